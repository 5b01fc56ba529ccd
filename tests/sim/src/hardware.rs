//! The cards of a scenario, with all the numbers that they go by.

use fastrand::Rng;
use gpuledger_sim_nvml::board::MAX_GPUS;

use crate::scenario::{Gpus, Kind, Scenario};

#[derive(Clone)]
pub struct Card {
    pub spec: Gpus,
    pub uuid: [u8; 16],
    /// A card that isn't listed has the three numbers only as a place in tables.
    pub index: u32,
    pub minor: u32,
    pub instance: u32,
    /// In domain 0, as device 0.
    pub bus: u8,
}

impl Card {
    /// Whether NVIDIA's driver has it.
    pub fn is_listed(&self) -> bool {
        self.spec.kind != Kind::Passthrough
    }

    pub fn iommu_group(&self) -> u32 {
        20 + self.index
    }

    /// The group through which that role's virtual machine reaches it. Each vGPU has its own.
    pub fn vfio_group(&self, role: usize) -> u32 {
        if self.is_listed() {
            100 + self.vgpu_number(role)
        } else {
            self.iommu_group()
        }
    }

    pub fn vgpu_instance(&self, role: usize) -> u32 {
        3_251_634_000 + self.vgpu_number(role)
    }

    fn vgpu_number(&self, role: usize) -> u32 {
        (role * MAX_GPUS) as u32 + self.index
    }

    /// Of the MIG instance at that position in the scenario.
    pub fn instance_uuid_text(&self, position: usize) -> String {
        let seed = (u128::from_be_bytes(self.uuid) as u64).wrapping_add(position as u64);
        format!(
            "MIG-{}",
            uuid_text(Rng::with_seed(seed).u128(..).to_be_bytes())
        )
    }

    /// The resource manager's id: domain << 16 | bus << 8 | device.
    pub fn gpu_id(&self) -> u32 {
        u32::from(self.bus) << 8
    }

    pub fn uuid_text(&self) -> String {
        format!("GPU-{}", uuid_text(self.uuid))
    }

    pub fn pci_address(&self) -> String {
        format!("0000:{:02x}:00.0", self.bus)
    }
}

pub fn uuid_text(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    [
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..],
    ]
    .join("-")
}

/// In the scenario's order. No listed card has two of index, minor and instance alike.
pub fn cards(scenario: &Scenario, rng: &mut Rng) -> Vec<Card> {
    let specs = scenario.cards();
    let count = specs
        .iter()
        .filter(|spec| spec.kind != Kind::Passthrough)
        .count() as u32;
    // Three different numbers need a cycle of three, even where there are fewer cards.
    let mut cycle: Vec<u32> = (0..count.max(3)).collect();
    rng.shuffle(&mut cycle);
    let places = (0..cycle.len()).filter(|&place| cycle[place] < count);
    let mut listed = places.map(|place| [0, 1, 2].map(|step| cycle[(place + step) % cycle.len()]));
    let mut unlisted = (count..).map(|index| [index; 3]);
    let card = |spec: &Gpus| {
        let numbers = if spec.kind == Kind::Passthrough {
            unlisted.next()
        } else {
            listed.next()
        };
        let [index, minor, instance] = numbers.expect("there are numbers for all");
        Card {
            spec: spec.clone(),
            uuid: rng.u128(..).to_be_bytes(),
            index,
            minor,
            instance,
            // NVML numbers cards in the order of their buses.
            bus: 0x1b + 0x0d * index as u8,
        }
    };
    specs.into_iter().map(card).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cards_numbers_disagree_and_indices_are_dense() {
        for count in 1..=16 {
            let scenario = Scenario::parse(&format!("[[gpu]]\ncount = {count}")).unwrap();
            let cards = cards(&scenario, &mut Rng::with_seed(count.into()));
            for Card {
                index,
                minor,
                instance,
                ..
            } in &cards
            {
                assert!(index != minor && minor != instance && instance != index);
            }
            let mut indices: Vec<_> = cards.iter().map(|card| card.index).collect();
            indices.sort_unstable();
            assert_eq!(indices, Vec::from_iter(0..count));
        }
    }
}
