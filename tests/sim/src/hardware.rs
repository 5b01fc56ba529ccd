//! The cards of a scenario, with all the numbers that they go by.

use fastrand::Rng;

use crate::scenario::{Gpus, Scenario};

#[derive(Clone)]
pub struct Card {
    pub spec: Gpus,
    pub uuid: [u8; 16],
    pub index: u32,
    pub minor: u32,
    pub instance: u32,
    /// In domain 0, as device 0.
    pub bus: u8,
}

impl Card {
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

/// In the scenario's order. No card has two of index, minor and instance alike.
pub fn cards(scenario: &Scenario, rng: &mut Rng) -> Vec<Card> {
    let specs = scenario
        .gpus
        .iter()
        .flat_map(|spec| std::iter::repeat_n(spec, spec.count));
    let count = specs.clone().count() as u32;
    // Three different numbers need a cycle of three, even where there are fewer cards.
    let mut cycle: Vec<u32> = (0..count.max(3)).collect();
    rng.shuffle(&mut cycle);
    let places = (0..cycle.len()).filter(|&place| cycle[place] < count);
    specs
        .zip(places)
        .map(|(spec, place)| Card {
            spec: spec.clone(),
            uuid: rng.u128(..).to_be_bytes(),
            index: cycle[place],
            minor: cycle[(place + 1) % cycle.len()],
            instance: cycle[(place + 2) % cycle.len()],
            // NVML numbers cards in the order of their buses.
            bus: 0x1b + 0x0d * cycle[place] as u8,
        })
        .collect()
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
