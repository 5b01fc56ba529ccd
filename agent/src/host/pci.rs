//! NVIDIA's cards as sysfs shows them, whichever driver has them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{names, read, read_number};
use crate::observation::{CpuSet, NumaNode, PciAddress};

const NVIDIA: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";

pub struct Pci {
    devices: PathBuf,
    /// Cards are not added to a running host, so they are looked for once.
    cards: Vec<PciAddress>,
}

impl Pci {
    pub fn scan(host_root: &Path) -> Self {
        let devices = host_root.join("sys/bus/pci/devices");
        let cards = names(&devices).filter(|name| {
            let starts = |file, with| {
                read(devices.join(name).join(file)).is_some_and(|text| text.starts_with(with))
            };
            // A virtual function is a vGPU of a card that the driver has.
            starts("vendor", NVIDIA)
                && starts("class", DISPLAY_CLASS)
                && !devices.join(name).join("physfn").exists()
        });
        let cards = cards.filter_map(|name| PciAddress::parse(&name)).collect();
        Self { devices, cards }
    }

    fn file(&self, card: PciAddress, name: &str) -> PathBuf {
        self.devices.join(card.to_string()).join(name)
    }

    fn link(&self, card: PciAddress, name: &str) -> Option<String> {
        Some(
            fs::read_link(self.file(card, name))
                .ok()?
                .file_name()?
                .to_str()?
                .to_owned(),
        )
    }

    /// `None` on a host that has no nodes to tell apart, where the file says -1.
    pub fn numa_node(&self, card: PciAddress) -> Option<NumaNode> {
        Some(NumaNode {
            id: read_number(self.file(card, "numa_node"))?,
            cpus: CpuSet::parse(&read(self.file(card, "local_cpulist"))?)?,
        })
    }

    /// Such as `10de:2330`. Only the driver knows the model's name.
    pub fn model(&self, card: PciAddress) -> Option<String> {
        let id = read(self.file(card, "device"))?;
        Some(format!("10de:{}", id.trim().strip_prefix("0x")?))
    }

    /// Bound to vfio-pci, or to a variant of it such as Grace's.
    pub fn passed_through(&self) -> Vec<PciAddress> {
        let is_vfio = |card: &PciAddress| {
            self.link(*card, "driver")
                .is_some_and(|driver| driver.contains("vfio"))
        };
        self.cards.iter().copied().filter(is_vfio).collect()
    }

    /// The files under `dev/vfio` through which a virtual machine can hold the card.
    pub fn vfio_files(&self, card: PciAddress) -> impl Iterator<Item = String> {
        let own = names(self.file(card, "vfio-dev")).map(|name| format!("devices/{name}"));
        own.chain(self.link(card, "iommu_group"))
    }
}
