//! Single calls to the resource manager, as NVIDIA's libraries make them.

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

use crate::abi::escape::{self, NV_ESC_RM_ALLOC, NV_ESC_RM_CONTROL, NV_ESC_RM_FREE};
use crate::abi::{AllocFields, Fields, class, control, object, status};

#[derive(Debug)]
pub enum Refusal {
    Errno(Errno),
    Status(u32),
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match *self {
            Self::Errno(errno) => write!(f, "the driver gave {errno}"),
            Self::Status(code) => {
                write!(
                    f,
                    "the driver gave {}",
                    status::name(code).unwrap_or("an unknown status")
                )
            }
        }
    }
}

impl std::error::Error for Refusal {}

pub type Outcome<T = ()> = Result<T, Refusal>;

pub fn ioctl(file: &File, request: u32, data: &mut [u8]) -> Outcome {
    // SAFETY: callers pass the structure of that request, and what it points to outlives the call.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request as _, data.as_mut_ptr()) };
    Errno::result(result).map(drop).map_err(Refusal::Errno)
}

pub fn escape(file: &File, number: u32, data: &mut [u8]) -> Outcome {
    ioctl(file, escape::request(number, data.len()), data)
}

pub fn check_status(data: &[u8], at: usize) -> Outcome {
    match data.at(at) {
        status::NV_OK => Ok(()),
        status => Err(Refusal::Status(status)),
    }
}

pub struct Client {
    pub file: File,
    pub handle: u32,
    fields: AllocFields,
    last_handle: u32,
}

impl Client {
    pub fn new(file: File, fields: AllocFields) -> Outcome<Self> {
        let mut client = Self {
            file,
            handle: 0,
            fields,
            last_handle: 0x5c00_0000,
        };
        client.handle = client.alloc_as(0, 0, class::NV01_ROOT_CLIENT, &mut [])?;
        Ok(client)
    }

    pub fn alloc(&mut self, parent: u32, class: u32, params: &mut [u8]) -> Outcome<u32> {
        self.last_handle += 1;
        self.alloc_as(self.last_handle, parent, class, params)
    }

    fn alloc_as(&self, handle: u32, parent: u32, class: u32, params: &mut [u8]) -> Outcome<u32> {
        let mut data = vec![0; self.fields.size];
        data.put(object::CLIENT, [self.handle, parent, handle, class]);
        if !params.is_empty() {
            data.put(object::PARAMS, params.as_mut_ptr() as u64);
        }
        if let Some(at) = self.fields.params_size {
            data.put(at, params.len() as u32);
        }
        escape(&self.file, NV_ESC_RM_ALLOC, &mut data)?;
        check_status(&data, self.fields.status).map(|()| data.at(object::HANDLE))
    }

    pub fn free(&self, parent: u32, handle: u32) -> Outcome {
        let mut data = [0; object::FREE_SIZE];
        data.put(object::CLIENT, self.handle);
        data.put(object::PARENT, parent);
        data.put(object::HANDLE, handle);
        escape(&self.file, NV_ESC_RM_FREE, &mut data)?;
        check_status(&data, object::FREE_STATUS)
    }

    pub fn control(&self, object: u32, command: u32, params: &mut [u8]) -> Outcome {
        let mut data = [0; control::SIZE];
        data.put(control::CLIENT, [self.handle, object, command]);
        data.put(control::PARAMS, params.as_mut_ptr() as u64);
        data.put(control::PARAMS_SIZE, params.len() as u32);
        escape(&self.file, NV_ESC_RM_CONTROL, &mut data)?;
        check_status(&data, control::STATUS)
    }
}
