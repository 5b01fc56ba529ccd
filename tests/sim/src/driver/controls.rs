//! The commands of `NV_ESC_RM_CONTROL`.

use super::{Caller, Driver, Ioctl};
use crate::abi::Fields;
use crate::abi::control::*;
use crate::abi::status::*;

const NO_GPU: u32 = u32::MAX;
/// More than any command here takes.
const MAX_PARAMS: u32 = 1 << 16;

impl Driver {
    pub(super) fn control(&mut self, call: &mut Ioctl) -> Result<(), u32> {
        self.objects
            .get(call.data.at(CLIENT), call.data.at(OBJECT))?;
        // The library makes this call before it reads GPM's counters.
        if call.data.at::<u32>(COMMAND) == GET_ATTACHED_IDS {
            self.advance();
        }
        let (address, size) = (call.data.at(PARAMS), call.data.at::<u32>(PARAMS_SIZE));
        if size > MAX_PARAMS {
            return Err(NV_ERR_NOT_SUPPORTED);
        }
        let mut params = call
            .caller
            .read(address, size as usize)
            .or(Err(NV_ERR_INVALID_ADDRESS))?;
        match (call.data.at(COMMAND), size) {
            (GET_BUILD_VERSION, 40) => self.build_version(call.caller, &mut params)?,
            (command, _) => self.command(command, &mut params)?,
        }
        call.caller
            .write(address, &params)
            .or(Err(NV_ERR_INVALID_ADDRESS))
    }

    /// libcuda checks the version with this: once for the strings' size, then for the strings.
    fn build_version(&self, caller: Caller, params: &mut [u8]) -> Result<(), u32> {
        let text = format!("{}\0", self.release);
        let buffers: [u64; 3] = params.at(8);
        if buffers.contains(&0) {
            params.put(0, text.len() as u32);
            return Ok(());
        }
        if (params.at::<u32>(0) as usize) < text.len() {
            return Err(NV_ERR_INVALID_PARAM_STRUCT);
        }
        let fill = |buffer| caller.write(buffer, text.as_bytes());
        buffers
            .into_iter()
            .try_for_each(fill)
            .or(Err(NV_ERR_INVALID_ADDRESS))
    }

    fn command(&self, command: u32, params: &mut [u8]) -> Result<(), u32> {
        let card = |id: u32| {
            self.listed()
                .find(|card| card.gpu_id() == id)
                .ok_or(NV_ERR_INVALID_ARGUMENT)
        };
        match (command, params.len()) {
            (GET_ATTACHED_IDS, 128) | (GET_PROBED_IDS, 256 | 384) => {
                let lists = params.len().min(256);
                params[..lists].fill(NO_GPU as u8);
                let mut cards: Vec<_> = self.listed().collect();
                cards.sort_by_key(|card| card.instance);
                for (slot, card) in cards.into_iter().enumerate() {
                    params.put(4 * slot, card.gpu_id());
                }
            }
            (GET_ID_INFO, 40) | (GET_ID_INFO_V2, 32) => {
                let card = card(params.at(0))?;
                // gpuFlags, deviceInstance and subDeviceInstance; only the first form has szName next.
                params.put(4, [0, card.instance, 0]);
                // sliStatus, boardId, gpuInstance and numaId
                params.put(
                    params.len() - 16,
                    [0, card.gpu_id(), card.instance, u32::MAX],
                );
            }
            (GET_PCI_INFO, 12) => {
                let bus = card(params.at(0))?.bus;
                params.put(4, [0, u32::from(bus)]);
            }
            (GET_FEATURES, _) => params.fill(0),
            (ATTACH_IDS, 132) | (DETACH_IDS, 128) | (SET_INHERITED_SHARE_POLICY, _) => {}
            (TIMER_GET_TIME, 8) => params.put(0, self.clock.unix_us(self.clock.now()) * 1000),
            (
                GET_ATTACHED_IDS | GET_PROBED_IDS | GET_ID_INFO | GET_ID_INFO_V2 | GET_PCI_INFO
                | ATTACH_IDS | DETACH_IDS | TIMER_GET_TIME,
                _,
            ) => return Err(NV_ERR_INVALID_PARAM_STRUCT),
            _ => return Err(NV_ERR_NOT_SUPPORTED),
        }
        Ok(())
    }
}
