//! Turns the output of `nvidia-smi -q` on a real machine into a scenario that shows the same.
//!
//! A recording is one moment, so its gauges stand still and its processes do no work. What it
//! doesn't hold is absent, except the energy counter, which follows the recorded power.

mod tenants;
mod tree;
mod values;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::tree::Node;
use crate::Scenario;
use crate::scenario::{Change, Gpus, Key, Kind, Setting};

/// How long a recording plays.
const LENGTH: Duration = Duration::from_millis(2500);

/// These read 0 before time zero, since a reader may count from its own start.
const COUNTS: [Key; 3] = [Key::EccCorrected, Key::EccUncorrected, Key::PcieReplays];
/// No card is throttled for hours within a play. So these start at their recorded whole seconds,
/// and gain only the fraction.
const TIMES: [Key; 5] = [
    Key::PowerCapNs,
    Key::SyncBoostNs,
    Key::SwThermalNs,
    Key::HwThermalNs,
    Key::PowerBrakeNs,
];

const NEVER_RECORDED: [Key; 5] = [
    Key::NvlinkTxKib,
    Key::NvlinkRxKib,
    Key::NvlinkReplayErrors,
    Key::NvlinkRecoveryErrors,
    Key::NvlinkCrcErrors,
];

pub struct Recording {
    /// The file's name without its extension, then `:idle` or `:load` if it has such sections.
    pub name: String,
    pub scenario: Scenario,
    /// In the scenario's order.
    pub cards: Vec<Recorded>,
}

pub struct Recorded {
    /// `None` for what is `N/A` or not printed.
    pub values: BTreeMap<Key, Option<u64>>,
    /// The simulator works this out from the other figures.
    pub free_mib: u64,
}

impl Recording {
    /// From XML, from the text of `-q`, or from a capture with sections headed `# STATE :: NAME`.
    pub fn load(path: &Path) -> Result<Vec<Self>> {
        let read = || {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            Self::parse(&name, &fs::read_to_string(path)?)
        };
        read().with_context(|| format!("recording {}", path.display()))
    }

    fn parse(name: &str, text: &str) -> Result<Vec<Self>> {
        if text.starts_with("<?xml") {
            return Ok(vec![Self::of(name.into(), &Node::from_xml(text)?, 0)?]);
        }
        let links = section(text, "capabilities :: nvlink -s").unwrap_or_default();
        let links = links.lines().filter(|line| line.ends_with("GB/s")).count();
        let mut queries = Vec::new();
        for state in ["idle", "load"] {
            let query = section(text, &format!("{state} :: query (-q)"));
            queries.extend(query.map(|query| (format!("{name}:{state}"), query)));
        }
        if queries.is_empty() {
            queries.push((name.into(), text));
        }
        let recording = |(name, query)| Self::of(name, &Node::from_text(query), links);
        queries.into_iter().map(recording).collect()
    }

    /// `links` counts the active NVLinks of all cards.
    fn of(name: String, log: &Node, links: usize) -> Result<Self> {
        let driver = log.get("kmd_version|driver_version")?.text.clone();
        let mut scenario = Scenario {
            driver,
            gpus: Vec::new(),
            ..Scenario::default()
        };
        let count = log.all("gpu").count();
        ensure!(count > 0, "it has no GPU");
        let mut cards = Vec::new();
        for (gpu, node) in log.all("gpu").enumerate() {
            let mut values = values::read(node).with_context(|| format!("GPU {gpu}"))?;
            values.insert(Key::Nvlinks, (links > 0).then_some((links / count) as u64));
            let (workloads, process_memory) = tenants::workloads(node, gpu)?;
            scenario.gpus.push(Gpus {
                process_memory,
                instances: tenants::instances(node, &workloads)?,
                ..card(node, &values)?
            });
            scenario.workloads.extend(workloads);
            cards.push(Recorded {
                values,
                free_mib: node.required("fb_memory_usage/free")?,
            });
        }
        scenario.check()?;
        Ok(Self {
            name,
            scenario,
            cards,
        })
    }
}

/// The output under that heading.
fn section<'a>(text: &'a str, heading: &str) -> Option<&'a str> {
    let (_, rest) = text.split_once(&format!("\n# {heading}\n"))?;
    let (_, output) = rest.split_once("####\n")?;
    output.split("\n####").next()
}

fn card(node: &Node, recorded: &BTreeMap<Key, Option<u64>>) -> Result<Gpus> {
    let mut values: BTreeMap<_, _> = recorded
        .iter()
        .map(|(&key, &value)| (key, Setting(value)))
        .collect();
    values.extend(NEVER_RECORDED.map(|key| (key, Setting(None))));
    values.extend(COUNTS.map(|key| (key, Setting(recorded[&key].and(Some(0))))));
    values.extend(TIMES.map(|key| {
        (
            key,
            Setting(recorded[&key].map(|ns| ns - ns % 1_000_000_000)),
        )
    }));
    let milliwatts = recorded[&Key::PowerMw];
    // The energy counter came with Volta.
    if milliwatts.is_none() || node.get("product_architecture")?.text == "Pascal" {
        values.insert(Key::EnergyMj, Setting(None));
    }
    let at_zero = Change {
        at: Some(Duration::ZERO),
        set: COUNTS
            .iter()
            .chain(&TIMES)
            .map(|&key| (key, Setting(recorded[&key])))
            .collect(),
        ..Change::default()
    };
    // Keeps the play going where there is no process.
    let at_the_end = Change {
        at: Some(LENGTH),
        ..Change::default()
    };
    let ids = node
        .get("pci/pci_device_id|device_id")?
        .text
        .trim_start_matches("0x");
    let watts = milliwatts.unwrap_or(0) as f64 / 1e3;
    Ok(Gpus {
        model: node.get("product_name")?.text.clone(),
        kind: match recorded[&Key::Virtualization] {
            Some(2) => Kind::VgpuGuest,
            _ if node.get("product_brand")?.text == "GeForce" => Kind::Geforce,
            _ => Kind::Datacenter,
        },
        pci_device_id: (u32::from_str_radix(ids, 16)? >> 16) as u16,
        memory_mib: node.required("fb_memory_usage/total")?,
        reserved_mib: node.required("fb_memory_usage/reserved")?,
        idle_watts: watts,
        busy_watts: watts,
        gpm: false,
        values,
        changes: vec![at_zero, at_the_end],
        ..Gpus::default()
    })
}
