//! Which GPU each of Slurm's numbers means.

use super::{Card, Target, devices};
use crate::{config::Config, host::read, names::environment::Variables};

/// The last is where slurmd keeps what it fetches from the controller.
const GRES_FILES: [&str; 3] = [
    "etc/slurm/gres.conf",
    "etc/slurm-llnl/gres.conf",
    "var/spool/slurmd/conf-cache/gres.conf",
];

/// Slurm's GPUs, by their numbers.
pub struct Order {
    pub gpus: Vec<Option<Target>>,
    is_sure: bool,
    /// Slurm has been told to manage just these.
    pub is_listed: bool,
}

impl Order {
    pub fn find(config: &Config, cards: &[Card]) -> Self {
        if !config.slurm_gpus.is_empty() {
            return Self {
                gpus: config
                    .slurm_gpus
                    .iter()
                    .map(|uuid| devices::by_uuid(cards, uuid))
                    .collect(),
                is_sure: true,
                is_listed: true,
            };
        }
        // Each instance has a number of its own, in an order that the node doesn't show.
        if cards.iter().any(|card| !card.instances.is_empty()) {
            return Self {
                gpus: Vec::new(),
                is_sure: false,
                is_listed: false,
            };
        }
        let file = |name: &str| read(config.host_root.join(name));
        let gres = GRES_FILES.into_iter().find_map(file).unwrap_or_default();
        let hostname = file("etc/hostname").unwrap_or_default();
        let Gres { minors, detector } =
            Gres::parse(&gres, hostname.trim().split('.').next().unwrap_or_default());
        let is_listed = !minors.is_empty() || detector.is_some();
        let mut listed: Vec<_> = minors
            .iter()
            .map(|minor| devices::with_minor(cards, &minor.to_string()))
            .collect();
        if listed.is_empty() {
            listed.extend(
                cards
                    .iter()
                    .filter(|card| card.gpu.minor.is_some())
                    .map(Some),
            );
        }
        // A detector puts the cards in an order of its own, whatever the files' order is.
        match detector {
            None if is_listed => {}
            Some(Detector::Nvidia) => listed.sort_by_key(|card| card.map(|card| card.gpu.minor)),
            _ => listed.sort_by_key(|card| {
                card.and_then(|card| card.gpu.pci)
                    .map(|pci| (pci.domain, pci.bus, pci.device))
            }),
        }
        Self {
            // Unlisted, Slurm may manage only some of the cards, by a list that can't be seen.
            is_sure: (is_listed && !listed.contains(&None)) || listed.len() == 1,
            gpus: listed
                .into_iter()
                .map(|card| card.map(devices::whole))
                .collect(),
            is_listed,
        }
    }

    /// `None` for each that matches no card, and whether the rest is sure.
    pub fn targets(&self, variables: &Variables, cards: &[Card]) -> (Vec<Option<Target>>, bool) {
        let Some(numbers) = variables
            .get("SLURM_JOB_GPUS")
            .or(variables.get("SLURM_STEP_GPUS"))
        else {
            // A job that has a part of a GPU, as a shard or by MPS, may have only this.
            return (Vec::new(), variables.get("CUDA_VISIBLE_DEVICES").is_none());
        };
        let uuids = [Some(numbers), variables.get("CUDA_VISIBLE_DEVICES")]
            .into_iter()
            .flatten()
            .find(|list| list.split(',').all(devices::is_uuid));
        match uuids {
            Some(uuids) => (
                uuids
                    .split(',')
                    .map(|uuid| devices::by_uuid(cards, uuid))
                    .collect(),
                true,
            ),
            None => (
                numbers
                    .split(',')
                    .map(|number| self.gpus.get(number.parse::<usize>().ok()?)?.clone())
                    .collect(),
                self.is_sure,
            ),
        }
    }
}

/// `nodes` is like `login,gpu[01-16,20]-ib`.
fn is_among(name: &str, nodes: &str) -> bool {
    let mut is_in_brackets = false;
    let mut patterns = nodes.split(|letter| {
        is_in_brackets = letter == '[' || (is_in_brackets && letter != ']');
        letter == ',' && !is_in_brackets
    });
    patterns.any(|pattern| {
        let Some((start, (ranges, end))) = pattern
            .split_once('[')
            .and_then(|(start, rest)| Some((start, rest.split_once(']')?)))
        else {
            return pattern == name;
        };
        let digits = name
            .strip_prefix(start)
            .and_then(|rest| rest.strip_suffix(end));
        ranges.split(',').any(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let [Ok(low), Ok(number), Ok(high)] =
                [first, digits.unwrap_or_default(), last].map(str::parse::<u64>)
            else {
                return false;
            };
            (low..=high).contains(&number)
                && digits == Some(&format!("{number:0width$}", width = first.len().min(20)))
        })
    })
}

/// What `gres.conf` says of this node's GPUs.
#[derive(Debug, Default, PartialEq, Eq)]
struct Gres {
    /// Of the `File=` entries, in order.
    minors: Vec<u32>,
    detector: Option<Detector>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Detector {
    Nvml,
    Nvidia,
}

impl Gres {
    fn parse(text: &str, hostname: &str) -> Self {
        /// The driver has no more.
        const MAX_MINOR: u32 = 254;
        let mut minors = Vec::new();
        // For all nodes, and for this one, which wins.
        let mut detectors = [None; 2];
        for line in text.trim_start_matches('\u{feff}').lines() {
            let line = line.split('#').next().unwrap_or_default();
            let value = |key: &str| {
                let mut pairs = line
                    .split_whitespace()
                    .filter_map(|pair| pair.split_once('='));
                pairs
                    .find(|(name, _)| name.eq_ignore_ascii_case(key))
                    .map(|(_, value)| value)
            };
            if value("NodeName").is_some_and(|nodes| !is_among(hostname, nodes)) {
                continue;
            }
            if let Some(name) = value("AutoDetect") {
                detectors[usize::from(value("NodeName").is_some())] =
                    Some(match &*name.to_ascii_lowercase() {
                        "nvml" => Some(Detector::Nvml),
                        "nvidia" => Some(Detector::Nvidia),
                        _ => None,
                    });
            }
            let is_gpu = value("Name").is_some_and(|name| name.eq_ignore_ascii_case("gpu"));
            // `/dev/nvidia[0-2,5],/dev/nvidia7`
            for item in value("File")
                .filter(|_| is_gpu)
                .into_iter()
                .flat_map(|files| files.split(','))
            {
                let range = item
                    .rsplit("nvidia")
                    .next()
                    .unwrap_or_default()
                    .trim_matches(['[', ']']);
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                if let (Ok(first), Ok(last @ ..=MAX_MINOR)) = (first.parse(), last.parse()) {
                    minors.extend(first..=last);
                }
            }
        }
        Self {
            minors,
            detector: detectors[1].or(detectors[0]).flatten(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Detector, Gres};

    #[test]
    fn a_node_is_found_in_a_host_list() {
        let among = |name| super::is_among(name, "login,gpu[01-16,20]-ib,n[8-10]");
        assert!(
            ["login", "gpu07-ib", "gpu20-ib", "n10"]
                .into_iter()
                .all(among)
        );
        assert!(
            !["gpu7-ib", "gpu17-ib", "gpu07", "n08", "20"]
                .into_iter()
                .any(among)
        );
    }

    #[test]
    fn gres_conf_gives_this_nodes_gpus_in_order() {
        let gres = "\u{feff}# Name=gpu File=/dev/nvidia9\r\nname=GPU file=/dev/nvidia[2-3,0],/dev/nvidia7 # two\r\n\n\
            NodeName=other Name=gpu File=/dev/nvidia4\nNodeName=here Name=gpu File=/dev/nvidia1\nName=shard File=/dev/nvidia5";
        assert_eq!(Gres::parse(gres, "here").minors, [2, 3, 0, 7, 1]);
        let gres = "NodeName=a AutoDetect=off\nAutoDetect=NVML\nNodeName=b AutoDetect=nvidia";
        assert_eq!(
            ["a", "b", "c"].map(|node| Gres::parse(gres, node).detector),
            [None, Some(Detector::Nvidia), Some(Detector::Nvml)]
        );
    }
}
