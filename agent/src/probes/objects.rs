//! One process's devices and channels in the driver, from which its contexts follow.

use std::collections::{BTreeMap, BTreeSet};

use gpuledger_ebpf::Object;

/// A client and a handle within it.
pub type Handle = (u32, u32);

/// Bounded by the probes' map of objects, which has an entry for each entry here.
#[derive(Default)]
pub struct Objects {
    /// With the driver's GPU id, where it is known.
    devices: BTreeMap<Handle, Option<u32>>,
    /// With its device's handle.
    channels: BTreeMap<Handle, u32>,
}

impl Objects {
    pub fn add_device(&mut self, device: Object) {
        self.devices.insert(
            (device.client, device.handle),
            Some(device.gpu_id).filter(|&id| id != 0),
        );
    }

    /// Returns the channel's GPU.
    pub fn add_channel(&mut self, channel: Object) -> Option<u32> {
        self.channels
            .insert((channel.client, channel.handle), channel.parent);
        self.gpu_of(channel.client, channel.parent)
    }

    /// Frees an object with all under it, as the driver does, and returns their handles.
    pub fn free(&mut self, Object { client, handle, .. }: Object) -> Vec<Handle> {
        let goes = |object: &Handle| object.0 == client && (handle == client || handle == object.1);
        let channels = self.channels.extract_if(.., |channel, device| {
            goes(channel) || goes(&(channel.0, *device))
        });
        let mut freed: Vec<Handle> = channels.map(|(channel, _)| channel).collect();
        freed.extend(
            self.devices
                .extract_if(.., |device, _| goes(device))
                .map(|(device, _)| device),
        );
        freed
    }

    pub fn free_all(&mut self) -> impl Iterator<Item = Handle> + use<> {
        let Self { devices, channels } = std::mem::take(self);
        devices.into_keys().chain(channels.into_keys())
    }

    pub fn gpus_with_channels(&self) -> BTreeSet<Option<u32>> {
        self.channels
            .iter()
            .map(|(&(client, _), &device)| self.gpu_of(client, device))
            .collect()
    }

    fn gpu_of(&self, client: u32, device: u32) -> Option<u32> {
        self.devices.get(&(client, device)).copied().flatten()
    }
}
