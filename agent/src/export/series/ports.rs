//! An InfiniBand or RoCE port's series.

use super::{List, Value};
use crate::{
    export::{
        catalogue::{self as names, DIRECTION, ERROR_TYPE},
        words::Word,
    },
    ledger::PortTotals,
    observation::PortCount,
};

pub fn add<'a>(
    list: &mut List<'a>,
    PortTotals {
        port,
        is_up,
        counts,
    }: &'a PortTotals,
) {
    let layer = if port.is_ethernet {
        "ethernet"
    } else {
        "infiniband"
    };
    let labels = [
        ("gpuledger.rdma.device", &*port.device),
        ("gpuledger.rdma.link_layer", layer),
    ];
    let state = is_up.map(|is_up| (names::RDMA_UP, None, u64::from(is_up)));
    let counts = counts.iter().map(|(count, total)| match count {
        PortCount::Bytes(direction) => {
            (names::RDMA_IO, Some((DIRECTION, direction.word())), *total)
        }
        PortCount::Errors(kind) => (names::RDMA_ERRORS, Some((ERROR_TYPE, &**kind)), *total),
    });
    for (metric, more, value) in counts.chain(state) {
        list.add(
            metric,
            labels.into_iter().chain(more),
            Value::Integer(value),
        )
        .with("gpuledger.rdma.port", Some(port.number));
    }
}
