//! The resource manager's tree of objects, from which it follows who holds which GPU.

use std::collections::BTreeMap;

use crate::abi::class::*;
use crate::abi::status::*;

pub struct Object {
    pub parent: u32,
    pub class: u32,
    /// A position in the scenario; none outside a device.
    pub gpu: Option<usize>,
    pub bytes: u64,
}

struct Client {
    /// The open file that it dies with.
    file: u64,
    pid: u32,
    objects: BTreeMap<u32, Object>,
}

/// What one process has on one GPU.
#[derive(Default)]
pub struct Presence {
    pub has_channel: bool,
    pub computes: bool,
    pub draws: bool,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Objects {
    clients: BTreeMap<u32, Client>,
    handles_given: u32,
}

/// The error is the driver's status.
type Outcome<T = ()> = Result<T, u32>;

impl Objects {
    fn fresh_handle(&mut self, base: u32) -> u32 {
        self.handles_given += 1;
        base + self.handles_given
    }

    pub fn add_client(&mut self, file: u64, pid: u32) -> u32 {
        let handle = self.fresh_handle(0xc1d0_0000);
        let root = Object {
            parent: 0,
            class: NV01_ROOT_CLIENT,
            gpu: None,
            bytes: 0,
        };
        self.clients.insert(
            handle,
            Client {
                file,
                pid,
                objects: [(handle, root)].into(),
            },
        );
        handle
    }

    pub fn get(&self, client: u32, handle: u32) -> Outcome<&Object> {
        let client = self.clients.get(&client).ok_or(NV_ERR_INVALID_CLIENT)?;
        client.objects.get(&handle).ok_or(NV_ERR_OBJECT_NOT_FOUND)
    }

    /// A handle of 0 leaves the choice to the driver.
    pub fn add(&mut self, client: u32, handle: u32, object: Object) -> Outcome<u32> {
        let handle = if handle == 0 {
            self.fresh_handle(0xcaf0_0000)
        } else {
            handle
        };
        let objects = &mut self
            .clients
            .get_mut(&client)
            .ok_or(NV_ERR_INVALID_CLIENT)?
            .objects;
        if objects.contains_key(&handle) {
            return Err(NV_ERR_INSERT_DUPLICATE_NAME);
        }
        objects.insert(handle, object);
        Ok(handle)
    }

    /// Frees all that is below it too.
    pub fn free(&mut self, client: u32, handle: u32) -> Outcome {
        self.get(client, handle)?;
        if handle == client {
            self.clients.remove(&client);
        } else if let Some(Client { objects, .. }) = self.clients.get_mut(&client) {
            let mut doomed = vec![handle];
            while let Some(handle) = doomed.pop() {
                objects.remove(&handle);
                let children = objects.iter().filter(|(_, object)| object.parent == handle);
                doomed.extend(children.map(|(child, _)| child));
            }
        }
        Ok(())
    }

    pub fn close_file(&mut self, file: u64) {
        self.clients.retain(|_, client| client.file != file);
    }

    /// For each GPU, by pid.
    pub fn census(&self, gpus: usize) -> Vec<BTreeMap<u32, Presence>> {
        let mut census = Vec::from_iter((0..gpus).map(|_| BTreeMap::<_, Presence>::new()));
        for client in self.clients.values() {
            for object in client.objects.values() {
                let Some(gpu) = object.gpu else { continue };
                let presence = census[gpu].entry(client.pid).or_default();
                presence.has_channel |= object.class == HOPPER_CHANNEL_GPFIFO_A;
                presence.computes |= object.class == HOPPER_COMPUTE_A;
                presence.draws |= object.class == HOPPER_A;
                presence.bytes += object.bytes;
            }
        }
        census
    }
}
