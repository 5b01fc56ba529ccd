//! The ways in which schedulers name a GPU.

use std::sync::Arc;

use super::{Card, Target};
use crate::observation::{Instance, MILLION};

/// A device plugin's id.
#[derive(Debug, PartialEq, Eq)]
pub enum Id {
    Whole(Target),
    /// One of several equal parts.
    Replica(Target),
    /// It stands for whichever card HAMi's scheduler chose.
    Hami(Option<Target>),
    Unresolved,
    NoGpu,
}

fn target(card: &Card, instance: Option<&Arc<Instance>>) -> Target {
    Target {
        gpu: card.gpu.uuid.clone(),
        instance: instance.map(|instance| instance.uuid.clone()),
    }
}

pub fn is_uuid(id: &str) -> bool {
    id.starts_with("GPU-") || id.starts_with("MIG-")
}

pub fn by_uuid(cards: &[Card], uuid: &str) -> Option<Target> {
    // Drivers before 470 had no UUIDs for instances: `MIG-GPU-…/GI/CI`.
    if let Some((card, ids)) = uuid
        .strip_prefix("MIG-")
        .and_then(|rest| rest.split_once('/'))
    {
        let card = cards
            .iter()
            .find(|known| known.gpu.uuid.eq_ignore_ascii_case(card))?;
        return by_instance_id(card, ids.split('/').next()?);
    }
    cards.iter().find_map(|card| {
        let instance = card
            .instances
            .iter()
            .find(|instance| instance.uuid.eq_ignore_ascii_case(uuid));
        (instance.is_some() || card.gpu.uuid.eq_ignore_ascii_case(uuid))
            .then(|| target(card, instance))
    })
}

fn by_instance_id(card: &Card, id: &str) -> Option<Target> {
    let instance = card
        .instances
        .iter()
        .find(|instance| id.parse() == Ok(instance.id))?;
    Some(target(card, Some(instance)))
}

pub fn whole(card: &Card) -> Target {
    target(card, None)
}

pub fn with_minor<'a>(cards: &'a [Card], minor: &str) -> Option<&'a Card> {
    let minor = minor.parse().ok()?;
    cards.iter().find(|card| card.gpu.minor == Some(minor))
}

pub fn of_plugin(cards: &[Card], resource: &str, id: &str) -> Id {
    /// `GPU-` and 36 characters.
    const UUID_BYTES: usize = 40;
    let (device, is_replica) = id
        .split_once("::")
        .or(id.split_once("/vgpu"))
        .map_or((id, false), |(device, _)| (device, true));
    let gke = device
        .strip_prefix("nvidia")
        .filter(|rest| rest.starts_with(|letter: char| letter.is_ascii_digit()));
    let found = if let Some(rest) = gke {
        match rest.split_once("/gi") {
            Some((minor, instance)) => {
                with_minor(cards, minor).and_then(|card| by_instance_id(card, instance))
            }
            None => with_minor(cards, rest).map(whole),
        }
    } else if is_uuid(device) {
        if let Some((uuid, number)) = device
            .split_at_checked(UUID_BYTES)
            .filter(|_| device.starts_with("GPU-"))
            && number
                .strip_prefix('-')
                .is_some_and(|number| number.parse::<u32>().is_ok())
        {
            return Id::Hami(by_uuid(cards, uuid));
        }
        by_uuid(cards, device)
    } else if resource.starts_with("nvidia.com/gpu") || resource.starts_with("nvidia.com/mig") {
        None
    } else {
        return Id::NoGpu;
    };
    found.map_or(
        Id::Unresolved,
        if is_replica { Id::Replica } else { Id::Whole },
    )
}

/// DRA's `gpu-MINOR` or `gpu-MINOR-mig-PROFILE-PROFILEID-START`.
pub fn of_claim(cards: &[Card], device: &str) -> Option<Target> {
    let rest = device.strip_prefix("gpu-")?;
    let Some((minor, mig)) = rest.split_once("-mig-") else {
        return with_minor(cards, rest).map(whole);
    };
    let card = with_minor(cards, minor)?;
    let plain = |profile: &str| profile.replace(['.', '+', '-'], "");
    let profile = plain(mig.rsplitn(3, '-').nth(2)?);
    let mut alike = card
        .instances
        .iter()
        .filter(|instance| plain(&instance.profile) == profile);
    alike
        .next()
        .filter(|_| alike.next().is_none())
        .map(|instance| target(card, Some(instance)))
}

/// `UUID,TYPE,MEBIBYTES,CORES:` for each device, and `;` after each container. Returns the
/// devices of the containers that have any, in order, with their millionths.
pub fn of_hami(cards: &[Card], annotation: &str) -> Vec<Option<Vec<(Target, u32)>>> {
    let device = |text: &str| {
        let [uuid, _, mebibytes, cores] = text.split(',').take(4).collect::<Vec<_>>()[..] else {
            return None;
        };
        let target = by_uuid(cards, uuid)?;
        let by_memory = || {
            let total = cards
                .iter()
                .find(|card| card.gpu.uuid == target.gpu)?
                .memory_bytes?;
            (u128::from(mebibytes.parse::<u32>().ok()?) * (1 << 20) * u128::from(MILLION))
                .checked_div(total.into())
        };
        let millionths = match cores.parse::<u32>().ok()? {
            0 => by_memory()?,
            percent => u128::from(percent) * 10_000,
        };
        Some((target, millionths.min(MILLION.into()) as u32))
    };
    let containers = annotation
        .split(';')
        .filter(|container| container.contains("GPU-"));
    containers
        .map(|container| {
            container
                .split(':')
                .filter(|text| !text.is_empty())
                .map(device)
                .collect()
        })
        .collect()
}
