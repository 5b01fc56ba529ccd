//! Runs a test in a virtual machine, for what the host's kernel cannot or must not be made to do.
//!
//! The guest has busybox, strace, the test's executable, the [`built`] artifacts and
//! `tests/scenarios`, all at their host paths. FUSE and CUSE are loaded, tracefs is not mounted,
//! and the only network is loopback. It shares no folder with the host. [`Software`] adds programs.

mod disk;
pub mod image;
mod initramfs;
mod kernel;
pub mod nvidia;
mod software;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use self::initramfs::Initramfs;
pub use self::kernel::Kernel;
pub use self::software::Software;
use crate::setup::apt;
use crate::{built, workspace_root};

/// Set only in a guest, to the description of its [`Machine`].
const GUEST: &str = "GPULEDGER_VM";
/// The guest makes this file once the body has returned; `init.sh` looks for it.
const BODY_RETURNED: &str = "/run/body-returned";
/// What `init.sh` prints if it finds that file and the test's executable succeeded.
const PASSED: &str = "gpuledger-vm: passed";

/// Which cgroup hierarchies the guest mounts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cgroups {
    /// One hierarchy per controller and `name=systemd` under `/sys/fs/cgroup`, and no v2.
    /// Debian's 6.12 has no v1 `memory` or `cpuset` controller.
    V1,
    /// Only the unified hierarchy, at `/sys/fs/cgroup`.
    #[default]
    V2,
}

/// The machine to boot.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub kernel: Kernel,
    pub cgroups: Cgroups,
    /// Whether the files in [`nvidia`] are there.
    pub nvidia_userspace: bool,
    pub software: &'static [Software],
    /// From power-on to power-off.
    pub timeout: Duration,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            kernel: Kernel::default(),
            cgroups: Cgroups::default(),
            nvidia_userspace: false,
            software: &[],
            timeout: Duration::from_secs(600),
        }
    }
}

impl Machine {
    fn has_disk(self) -> bool {
        !self.software.is_empty()
    }

    fn kernel_files(self) -> Result<PathBuf> {
        self.kernel.fetch(self.has_disk())
    }
}

/// Runs `body` as root in `machine`, by running the calling test again in there.
///
/// Call it on the test's own thread. Code outside `body` runs on both host and guest. A test may
/// call this for several machines; each guest runs only the body meant for it.
///
/// # Panics
///
/// With the guest's output, unless `body` ran there and returned.
#[track_caller]
pub fn run_this_test(machine: Machine, body: impl FnOnce()) {
    match env::var(GUEST) {
        Ok(guest) if guest == format!("{machine:?}") => {
            body();
            fs::write(BODY_RETURNED, "").expect("the guest's /run is writable");
        }
        Ok(_) => {}
        Err(_) => match run_in_guest(machine) {
            Ok(console) => println!("{console}"),
            Err(error) => panic!("in {machine:?}: {error:#}"),
        },
    }
}

/// Installs and fetches what `machine` needs. [`run_this_test`] does this too.
pub fn prepare(machine: Machine) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "tests in virtual machines need an x86-64 host"
    );
    apt::install(&["qemu-system-x86", "busybox-static", "cpio", "strace"])?;
    machine.kernel_files()?;
    if machine.has_disk() {
        apt::install(&["e2fsprogs"])?;
    }
    for software in machine.software {
        software.fetch()?;
    }
    if machine.nvidia_userspace {
        nvidia::fetch()?;
    }
    Ok(())
}

fn run_in_guest(machine: Machine) -> Result<String> {
    prepare(machine)?;
    let scratch = TempDir::new()?;
    let [initramfs, disk, console] =
        ["initramfs", "disk", "console"].map(|name| scratch.path().join(name));
    let mut files = guest_files(machine)?;
    if machine.has_disk() {
        disk::make(machine.software, &files, &disk)?;
        files = starting_with(include_str!("to_disk.sh"))?;
    }
    files.add(
        &machine.kernel_files()?.join("modules"),
        Path::new("/modules"),
    )?;
    files.pack(&initramfs)?;
    boot(machine, &initramfs, &disk, &console)
}

fn starting_with(init: &str) -> Result<Initramfs> {
    let files = Initramfs::new()?;
    files.add(Path::new("/bin/busybox"), Path::new("/bin/busybox"))?;
    files.write_executable("/init", init)?;
    Ok(files)
}

fn guest_files(machine: Machine) -> Result<Initramfs> {
    let thread = thread::current();
    let test = thread.name().context("not on the test's own thread")?;
    let executable = env::current_exe()?;
    let files = starting_with(include_str!("init.sh"))?;
    for program in [&executable, Path::new("/usr/bin/strace")] {
        files.add_with_libraries(program, program)?;
    }
    let scenarios = workspace_root().join("tests/scenarios");
    if scenarios.exists() {
        files.add(&scenarios, &scenarios)?;
    }
    if machine.nvidia_userspace {
        nvidia::add_to(&files)?;
    }

    let mut settings = format!(
        "cgroups={:?}\ntest_executable={}\ntest_name={}\nexport {GUEST}={}\n",
        machine.cgroups,
        quote(&executable.to_string_lossy())?,
        quote(test)?,
        quote(&format!("{machine:?}"))?,
    );
    for (variable, path) in built::environment()? {
        files.add_with_libraries(path, path)?;
        settings += &format!("export {variable}={}\n", quote(&path.to_string_lossy())?);
    }
    files.write_executable("/settings", &settings)?;
    Ok(files)
}

fn quote(word: &str) -> Result<String> {
    Ok(shlex::try_quote(word)?.into_owned())
}

fn boot(machine: Machine, initramfs: &Path, disk: &Path, console: &Path) -> Result<String> {
    const TIMED_OUT: i32 = 124;
    let drive = format!("file={},format=raw,if=virtio,cache=unsafe", disk.display());
    let storage: &[&str] = if machine.has_disk() {
        &["-m", "4096", "-drive", &drive]
    } else {
        &["-m", "2048"]
    };
    // `timeout` ends qemu even if this process is killed first.
    let qemu = Command::new("timeout")
        .args(["--foreground", "--kill-after=10"])
        .arg(machine.timeout.as_secs_f64().to_string())
        .args([
            "qemu-system-x86_64",
            "-nodefaults",
            "-no-reboot",
            "-accel",
            "tcg",
        ])
        .args(["-smp", "2", "-nic", "none", "-display", "none"])
        .args(storage)
        .args(["-serial", &format!("file:{}", console.display())])
        // Emulated timers are too uneven for the kernel's checks on them.
        .args([
            "-append",
            "console=ttyS0 quiet panic=-1 no_timer_check tsc=reliable",
        ])
        .arg("-kernel")
        .arg(machine.kernel_files()?.join("vmlinuz"))
        .arg("-initrd")
        .arg(initramfs)
        .stdin(Stdio::null())
        .output()
        .context("cannot start qemu")?;
    let complaint = String::from_utf8_lossy(&qemu.stderr);
    let console = fs::read(console).with_context(|| format!("qemu did not start: {complaint}"))?;
    // The prefix keeps the guest's test summary from being read as the host's.
    let console: String = String::from_utf8_lossy(&console)
        .lines()
        .map(|line| format!("guest| {line}\n"))
        .collect();
    match qemu.status.code() {
        Some(0) if console.contains(PASSED) => Ok(console),
        Some(0) => bail!("the test did not pass\n{console}"),
        Some(TIMED_OUT) => bail!("the guest ran out of time\n{console}"),
        _ => bail!("qemu failed ({}): {complaint}\n{console}", qemu.status),
    }
}
