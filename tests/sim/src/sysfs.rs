//! What the host's kernel says of the cards, under the host root.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;

use crate::hardware::Card;
use crate::scenario::Kind;

pub fn write(root: &Path, cards: &[Card]) -> Result<()> {
    let sys = root.join("sys");
    fs::create_dir_all(sys.join("bus/pci/devices"))?;
    for card in cards {
        let (spec, address, group) = (&card.spec, card.pci_address(), card.iommu_group());
        let place = format!("devices/pci0000:{:02x}/{address}", card.bus);
        let device = sys.join(&place);
        fs::create_dir_all(&device)?;
        // A VGA controller, or a 3D controller.
        let class = if spec.kind == Kind::Geforce {
            "0x030000"
        } else {
            "0x030200"
        };
        for (name, text) in [
            ("vendor", "0x10de"),
            ("device", &format!("{:#06x}", spec.pci_device_id)),
            ("class", class),
            ("numa_node", &spec.numa_node.to_string()),
            ("local_cpulist", &spec.local_cpulist),
        ] {
            fs::write(device.join(name), format!("{text}\n"))?;
        }
        symlink(
            format!("../../../{place}"),
            sys.join("bus/pci/devices").join(&address),
        )?;

        let driver = if card.is_listed() {
            "nvidia"
        } else {
            "vfio-pci"
        };
        let driver = format!("bus/pci/drivers/{driver}");
        let iommu_group = format!("kernel/iommu_groups/{group}");
        fs::create_dir_all(sys.join(&driver))?;
        symlink(format!("../../../{driver}"), device.join("driver"))?;
        symlink(
            format!("../../../../{place}"),
            sys.join(&driver).join(&address),
        )?;
        let members = sys.join(&iommu_group).join("devices");
        fs::create_dir_all(&members)?;
        symlink(
            format!("../../../{iommu_group}"),
            device.join("iommu_group"),
        )?;
        symlink(format!("../../../../{place}"), members.join(&address))?;
        if !card.is_listed() {
            vfio_file(root, group)?;
        }
    }
    Ok(())
}

/// Makes `dev/vfio/GROUP`, as a plain file, unless it is there.
pub fn vfio_file(root: &Path, group: u32) -> Result<std::path::PathBuf> {
    let directory = root.join("dev/vfio");
    fs::create_dir_all(&directory)?;
    let path = directory.join(group.to_string());
    fs::write(&path, "")?;
    Ok(path)
}
