//! Calls on `nvidiactl` and `nvidiaN`.

use nix::errno::Errno;

use super::objects::Object;
use super::{Driver, Ioctl, Node};
use crate::abi::class::*;
use crate::abi::escape::*;
use crate::abi::status::*;
use crate::abi::{AllocFields, Fields, card, control, object, version_check};
use crate::scenario::AllocLayout;

impl Driver {
    /// Returns the status. A `forced` one is given without doing the work.
    pub(super) fn escape(
        &mut self,
        node: Node,
        call: &mut Ioctl,
        forced: Option<u32>,
    ) -> Result<u32, Errno> {
        type Handler = fn(&mut Driver, &mut Ioctl) -> Result<(), u32>;
        let (status_at, handler): (usize, Handler) = match (node, call.number(), call.data.len()) {
            (Node::Control, NV_ESC_RM_ALLOC, size) => {
                let layouts = [AllocLayout::Nvos21, AllocLayout::Nvos64];
                let mut fields = layouts
                    .iter()
                    .map(|&one| AllocFields::of(one, self.version));
                (
                    fields
                        .find(|one| one.size == size)
                        .ok_or(Errno::EINVAL)?
                        .status,
                    Self::alloc,
                )
            }
            (Node::Control, NV_ESC_RM_FREE, object::FREE_SIZE) => (object::FREE_STATUS, Self::free),
            (Node::Control, NV_ESC_RM_CONTROL, control::SIZE) => (control::STATUS, Self::control),
            _ => return self.module_call(node, call).map(|()| NV_OK),
        };
        let status = forced.unwrap_or_else(|| handler(self, call).err().unwrap_or(NV_OK));
        call.data.put(status_at, status);
        Ok(status)
    }

    /// The calls that the kernel module answers itself. They fail by errno.
    fn module_call(&self, node: Node, call: &mut Ioctl) -> Result<(), Errno> {
        match (node, call.number(), call.data.len()) {
            (Node::Control, NV_ESC_CHECK_VERSION_STR, version_check::SIZE) => {
                self.check_version(&mut call.data)
            }
            (Node::Control, NV_ESC_CARD_INFO, _) => self.card_info(&mut call.data),
            (Node::Control, NV_ESC_SYS_PARAMS, 8)
            | (Node::Control, NV_ESC_ATTACH_GPUS_TO_FD, 4..)
            | (Node::Gpu(_), NV_ESC_REGISTER_FD, 4) => Ok(()),
            (Node::Gpu(_), NV_ESC_WAIT_OPEN_COMPLETE, 8) => {
                call.data.fill(0);
                Ok(())
            }
            (Node::Gpu(_), NV_ESC_NUMA_INFO, 4..) => {
                call.data.fill(0);
                call.data.put(0, -1i32); // the card is no NUMA node
                Ok(())
            }
            _ => Err(Errno::EINVAL),
        }
    }

    fn check_version(&self, data: &mut [u8]) -> Result<(), Errno> {
        use version_check::*;
        let theirs = data[TEXT..].split(|&byte| byte == 0).next();
        let refused = data.at::<u32>(COMMAND) == STRICT && theirs != Some(self.release.as_bytes());
        data.put(REPLY, 1u32);
        data[TEXT..].fill(0);
        data.put_bytes(TEXT, self.release.as_bytes());
        if refused { Err(Errno::EINVAL) } else { Ok(()) }
    }

    fn card_info(&self, data: &mut [u8]) -> Result<(), Errno> {
        if data.len() / card::SIZE < self.listed().count() {
            return Err(Errno::EINVAL);
        }
        data.fill(0);
        let mut cards: Vec<_> = self.listed().collect();
        cards.sort_by_key(|card| card.minor);
        for (entry, card) in data.chunks_exact_mut(card::SIZE).zip(cards) {
            entry.put(card::VALID, 1u8);
            entry.put(card::BUS, card.bus);
            entry.put(card::VENDOR, 0x10de_u16);
            entry.put(card::DEVICE, card.spec.pci_device_id);
            entry.put(card::GPU_ID, card.gpu_id());
            entry.put(card::FB_SIZE, card.spec.memory_mib << 20);
            entry.put(card::MINOR, card.minor);
        }
        Ok(())
    }

    fn alloc(&mut self, call: &mut Ioctl) -> Result<(), u32> {
        let [client, parent, handle, class] = call.data.at::<[u32; 4]>(object::CLIENT);
        if matches!(class, NV01_ROOT | NV01_ROOT_NON_PRIV | NV01_ROOT_CLIENT) {
            let pid = self.files.get(&call.file).ok_or(NV_ERR_INVALID_CLIENT)?.pid;
            call.data
                .put(object::HANDLE, self.objects.add_client(call.file, pid));
            call.data.put(object::CLASS, NV01_ROOT_CLIENT);
            return Ok(());
        }
        let params = |size| {
            call.caller
                .read(call.data.at(object::PARAMS), size)
                .or(Err(NV_ERR_INVALID_ADDRESS))
        };
        let mut new = Object {
            parent,
            class,
            gpu: self.objects.get(client, parent)?.gpu,
            bytes: 0,
        };
        if class == NV01_DEVICE_0 {
            let instance: u32 = params(4)?.at(0);
            let gpu = self
                .cards
                .iter()
                .position(|card| card.is_listed() && card.instance == instance);
            new.gpu = Some(gpu.ok_or(NV_ERR_INVALID_ARGUMENT)?);
        } else if class == NV01_MEMORY_LOCAL_USER {
            new.bytes = params(MEMORY_SIZE + 8)?.at(MEMORY_SIZE);
            if new.bytes > self.free_memory(new.gpu.ok_or(NV_ERR_INVALID_OBJECT_PARENT)?) {
                return Err(NV_ERR_NO_MEMORY);
            }
        }
        call.data
            .put(object::HANDLE, self.objects.add(client, handle, new)?);
        self.take_census();
        Ok(())
    }

    fn free(&mut self, call: &mut Ioctl) -> Result<(), u32> {
        self.objects
            .free(call.data.at(object::CLIENT), call.data.at(object::HANDLE))?;
        self.take_census();
        Ok(())
    }
}
