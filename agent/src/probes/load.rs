//! Loads and attaches the probes, or says why that can't be done.

use std::{error::Error, fmt, io};

use aya::{Ebpf, EbpfLoader, programs::RawTracePoint};

use super::{kernel, maps::Plain};

/// Built by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../agent-ebpf/probes.bpf.o"
));

/// Each program has its tracepoint's name. Ends come before beginnings, so that nothing is seen
/// to begin whose end could be missed.
const PROGRAMS: [&str; 4] = [
    "sched_process_exit",
    "sched_process_exec",
    "sys_exit",
    "sys_enter",
];

#[derive(Debug)]
pub enum LoadError {
    NoBtf(String),
    NoPermission,
    OtherPidNamespace,
    Refused(String),
    TurnedOff,
}

impl LoadError {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NoBtf(_) => "no_btf",
            Self::NoPermission => "no_permission",
            Self::OtherPidNamespace => "pid_namespace",
            Self::Refused(_) => "refused",
            Self::TurnedOff => "turned_off",
        }
    }

    pub(super) fn from_aya(error: impl Error + 'static) -> Self {
        let causes = || std::iter::successors(Some(&error as &dyn Error), |&cause| cause.source());
        // The verifier answers EACCES, so that is no sign of a missing privilege.
        if causes()
            .filter_map(|cause| cause.downcast_ref::<io::Error>())
            .any(|io| io.raw_os_error() == Some(libc::EPERM))
        {
            return Self::NoPermission;
        }
        let text = causes()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(": ");
        tracing::debug!("{text}");
        // A verifier's log is long, and its verdict is at the end.
        let mut last: Vec<&str> = text
            .lines()
            .rev()
            .filter(|line| !line.is_empty())
            .take(4)
            .collect();
        last.reverse();
        Self::Refused(last.join("; "))
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TurnedOff => formatter.write_str("they are turned off"),
            Self::NoBtf(why) => write!(
                formatter,
                "the kernel's BTF cannot be read from {}: {why}. Use a kernel built with \
                 CONFIG_DEBUG_INFO_BTF=y, and in a container mount /sys/kernel/btf",
                kernel::BTF_PATH
            ),
            Self::NoPermission => formatter.write_str(
                "no permission to load eBPF. Run as root, or grant CAP_BPF and CAP_PERFMON",
            ),
            Self::OtherPidNamespace => formatter.write_str(
                "the agent is not in the host's pid namespace, so it cannot tell whose pids the \
                 kernel and the driver report. Use `--pid=host` or `hostPID: true`",
            ),
            Self::Refused(why) => write!(
                formatter,
                "the kernel refused them ({why}). Use Linux 5.10 or later"
            ),
        }
    }
}

pub fn load() -> Result<Ebpf, LoadError> {
    // aya parses the kernel's BTF here, unasked. The probes need none of it, and freeing it before
    // the file is read again keeps the peak down.
    let mut loader = EbpfLoader::new();
    loader.btf(None);
    let kernel = Plain(kernel::describe()?);
    let agent_pid = std::process::id();
    // Before Linux 5.11 maps count as locked memory. If this fails, making them will say so.
    let unlimited = nix::sys::resource::RLIM_INFINITY;
    let _ = nix::sys::resource::setrlimit(
        nix::sys::resource::Resource::RLIMIT_MEMLOCK,
        unlimited,
        unlimited,
    );
    let mut ebpf = loader
        .override_global("KERNEL", &kernel, true)
        .override_global("AGENT_PID", &agent_pid, true)
        .load(OBJECT)
        .map_err(LoadError::from_aya)?;
    for name in PROGRAMS {
        program(&mut ebpf, name)
            .load()
            .map_err(LoadError::from_aya)?;
    }
    Ok(ebpf)
}

pub fn attach(ebpf: &mut Ebpf) -> Result<(), LoadError> {
    PROGRAMS.iter().try_for_each(|name| {
        program(ebpf, name)
            .attach(name)
            .map(drop)
            .map_err(LoadError::from_aya)
    })
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> &'a mut RawTracePoint {
    let program = ebpf
        .program_mut(name)
        .and_then(|program| program.try_into().ok());
    program.expect("the embedded object has this raw tracepoint")
}
