//! A card's MIG instances. Compute instances share their GPU instance's memory and counters, so
//! they are not told apart.

use std::{collections::BTreeMap, sync::Arc};

use nvml_wrapper::{Device, error::NvmlError};

use super::{
    gpm::Gpm,
    memory,
    raw::{get, known, symbol},
};
use crate::observation::{Absence, Instance, InstanceReading, Known, Memory};

const MAX_SLOTS: u32 = 64;

/// By id.
#[derive(Default)]
pub struct Instances<'a>(BTreeMap<u32, Present<'a>>);

struct Present<'a> {
    instance: Arc<Instance>,
    memory: Known<Memory>,
    gpm: Gpm<'a>,
}

pub fn is_enabled(device: &Device) -> Known<bool> {
    match known(device.mig_mode()) {
        Err(Absence::NotSupported) => Ok(false),
        mode => mode.map(|mode| mode.current == 1),
    }
}

impl<'a> Instances<'a> {
    /// Looks again. If that fails, all stays as it was.
    pub fn find(&mut self, card: &Device<'a>) -> Known<()> {
        // A card has as many slots as slices.
        let slots = known(card.mig_device_count())?.min(MAX_SLOTS);
        let mut found = BTreeMap::new();
        for slot in 0..slots {
            let device = match card.mig_device_by_index(slot) {
                Err(NvmlError::NotFound) => continue,
                device => known(device)?,
            };
            let instance = self.describe(&device, slots)?;
            found
                .entry(instance.id)
                .or_insert_with(|| (instance, memory(&device)));
        }
        let present = found.into_iter().map(|(id, (instance, memory))| {
            // An id is reused, and another instance's sample is no beginning for this one.
            let same = self
                .0
                .remove(&id)
                .filter(|known| known.instance == instance);
            let gpm = same.map(|known| known.gpm).unwrap_or_default();
            (
                id,
                Present {
                    instance,
                    memory,
                    gpm,
                },
            )
        });
        self.0 = present.collect();
        Ok(())
    }

    fn describe(&self, device: &Device, card_slices: u32) -> Known<Arc<Instance>> {
        let lib = device.nvml().lib();
        let get_id = symbol(&lib.nvmlDeviceGetGpuInstanceId)?;
        // SAFETY: the handle is live, and the pointer is to a number.
        let id = unsafe { get(|id| get_id(device.handle(), id)) }?;
        let uuid = known(device.uuid())?;
        if let Some(known) = self.0.get(&id).filter(|known| *known.instance.uuid == uuid) {
            return Ok(known.instance.clone());
        }
        let get_attributes = symbol(&lib.nvmlDeviceGetAttributes_v2)?;
        // SAFETY: the handle is live, and the structure is plain numbers.
        let attributes = unsafe { get(|attributes| get_attributes(device.handle(), attributes)) }?;
        let slices = attributes.gpuInstanceSliceCount;
        let profile = device
            .name()
            .ok()
            .and_then(|name| profile_in(&name).map(str::to_owned));
        let by_size = || format!("{slices}g.{}gb", attributes.memorySizeMB.div_ceil(1024));
        Ok(Arc::new(Instance {
            id,
            uuid: uuid.into(),
            profile: profile.unwrap_or_else(by_size),
            slices,
            card_slices,
        }))
    }

    pub fn read(&mut self, card: &Device<'a>, gpm: Known<()>) -> Vec<InstanceReading> {
        let readings = self.0.iter_mut().map(|(&id, present)| InstanceReading {
            instance: present.instance.clone(),
            memory: present.memory,
            profile: gpm.and_then(|()| present.gpm.read(card, Some(id))),
        });
        readings.collect()
    }
}

/// A compute instance that is a part of its GPU instance has its own size in front.
fn profile_in(name: &str) -> Option<&str> {
    let (_, profile) = name.rsplit_once(" MIG ")?;
    let inner = profile
        .split_once("c.")
        .filter(|(size, _)| size.parse::<u32>().is_ok());
    Some(inner.map_or(profile, |(_, profile)| profile))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_profile_is_the_gpu_instances() {
        let of = super::profile_in;
        assert_eq!(of("NVIDIA H100 80GB HBM3 MIG 3g.40gb"), Some("3g.40gb"));
        assert_eq!(of("NVIDIA A100-SXM4-40GB MIG 1c.3g.20gb"), Some("3g.20gb"));
        assert_eq!(of("NVIDIA A30 MIG 1g.6gb+me"), Some("1g.6gb+me"));
        assert_eq!(of("NVIDIA A30"), None);
    }
}
