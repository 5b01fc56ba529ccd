//! What every call goes through: the board, the open driver, and the scenario's faults.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use crate::board::{self, Board, Fault, Gpu, Mapping};
use crate::ffi::{Error, Outcome};

/// `nvmlDevice_t`: the index plus one, so that it is never null.
pub type Handle = usize;

struct Installation {
    board: Mapping,
    control_path: PathBuf,
}

struct Session {
    control: File,
    client: u32,
    references: u32,
}

static INSTALLATION: OnceLock<Option<Installation>> = OnceLock::new();
static SESSION: Mutex<Option<Session>> = Mutex::new(None);

fn session() -> MutexGuard<'static, Option<Session>> {
    SESSION.lock().unwrap_or_else(PoisonError::into_inner)
}

fn find_installation() -> Option<Installation> {
    // SAFETY: zeroes are a valid `Dl_info`, and on success its name is a C string.
    let library = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr((&raw const INSTALLATION).cast(), &mut info) == 0 {
            return None;
        }
        CStr::from_ptr(info.dli_fname)
    };
    let library = Path::new(OsStr::from_bytes(library.to_bytes()))
        .canonicalize()
        .ok()?;
    Some(Installation {
        board: Mapping::open(&library.with_file_name(board::FILE_NAME)).ok()?,
        // The library is in ROOT/usr/lib/TRIPLE.
        control_path: library.ancestors().nth(4)?.join("dev/nvidiactl"),
    })
}

pub fn unix_us() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_micros() as u64
}

/// One call into the library.
pub struct Call {
    position: usize,
    pub board: &'static Board,
    control_path: &'static Path,
}

impl Call {
    pub fn begin(position: usize) -> Outcome<Self> {
        let Installation {
            board,
            control_path,
        } = INSTALLATION
            .get_or_init(find_installation)
            .as_ref()
            .ok_or(Error::DriverNotLoaded)?;
        board.calls[position].fetch_add(1, Relaxed);
        let call = Self {
            position,
            board,
            control_path,
        };
        call.suffer(Fault::ALL_GPUS)?;
        Ok(call)
    }

    pub fn gpus(&self) -> Outcome<&'static [Gpu]> {
        session().as_ref().ok_or(Error::Uninitialized)?;
        Ok(&self.board.gpus[..self.board.gpu_count as usize])
    }

    pub fn gpu(&self, handle: Handle) -> Outcome<&'static Gpu> {
        let index = handle.wrapping_sub(1);
        let gpu = self.gpus()?.get(index).ok_or(Error::InvalidArgument)?;
        self.suffer(index as u32)?;
        Ok(gpu)
    }

    /// Whether a fault with this effect is in force now, for this call on that NVML index.
    pub fn has_fault(&self, effect: u32, gpu: u32) -> bool {
        self.board.faults[..self.board.fault_count as usize]
            .iter()
            .any(|fault| {
                let now = match self.board.zero_us.load(Relaxed) {
                    0 => -1,
                    zero => unix_us() as i64 - zero as i64,
                };
                fault.call as usize == self.position
                    && fault.effect == effect
                    && (fault.gpu == gpu || fault.gpu == Fault::ALL_GPUS)
                    && (fault.from_us..fault.until_us).contains(&now)
            })
    }

    fn suffer(&self, gpu: u32) -> Outcome {
        while self.has_fault(Fault::HANG, gpu) {
            std::thread::sleep(Duration::from_millis(50));
        }
        if self.has_fault(Fault::CRASH, gpu) {
            // SAFETY: plain system calls, on a valid limit; they end the process without a core.
            unsafe {
                libc::setrlimit(
                    libc::RLIMIT_CORE,
                    &libc::rlimit {
                        rlim_cur: 0,
                        rlim_max: 0,
                    },
                );
                libc::signal(libc::SIGSEGV, libc::SIG_DFL);
                libc::raise(libc::SIGSEGV);
            }
        }
        if self.has_fault(Fault::NOT_SUPPORTED, gpu) {
            return Err(Error::NotSupported);
        }
        Ok(())
    }

    pub fn open_driver(&self) -> Outcome {
        let mut session = session();
        if let Some(session) = &mut *session {
            session.references += 1;
            return Ok(());
        }
        let control = File::options()
            .read(true)
            .write(true)
            .open(self.control_path);
        let control = control.map_err(|_| Error::DriverNotLoaded)?;
        let mut version = [0; 18];
        version[0] = u32::from(b'2'); // NV_RM_API_VERSION_CMD_QUERY
        escape(&control, 210, &mut version)?; // NV_ESC_CHECK_VERSION_STR
        let mut root = [0, 0, 0, 0x41, 0, 0, 0, 0]; // NV01_ROOT_CLIENT
        escape(&control, 0x2b, &mut root)?; // NV_ESC_RM_ALLOC
        *session = Some(Session {
            control,
            client: root[2],
            references: 1,
        });
        Ok(())
    }

    pub fn close_driver(&self) -> Outcome {
        let mut session = session();
        let open = session.as_mut().ok_or(Error::Uninitialized)?;
        open.references -= 1;
        if open.references == 0 {
            *session = None;
        }
        Ok(())
    }

    /// Makes a control call, as the real library does for what it can't cache.
    pub fn ask_driver(&self) -> Outcome {
        let session = session();
        let Session {
            control, client, ..
        } = session.as_ref().ok_or(Error::Uninitialized)?;
        let mut ids = [0u32; 32];
        let address = ids.as_mut_ptr() as u64;
        let (low, high) = (address as u32, (address >> 32) as u32);
        // NV_ESC_RM_CONTROL with NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS
        escape(
            control,
            0x2a,
            &mut [*client, *client, 0x201, 0, low, high, 128, 0],
        )
    }
}

fn escape<const WORDS: usize>(file: &File, number: u32, words: &mut [u32; WORDS]) -> Outcome {
    let request = libc::_IOWR::<[u32; WORDS]>(b'F'.into(), number);
    // SAFETY: the request carries the size of `words`.
    match unsafe { libc::ioctl(file.as_raw_fd(), request, words.as_mut_ptr()) } {
        0 => Ok(()),
        _ => Err(Error::Unknown),
    }
}
