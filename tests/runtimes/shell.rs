//! Users, commands and daemons in a guest, which has no service manager.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use gpuledger_rig::setup::command::Checked;
use gpuledger_tests::agent::wait_for;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

#[derive(Clone, Copy)]
pub struct User {
    pub name: &'static str,
    pub id: u32,
    pub home: &'static str,
}

pub const ROOT: User = User {
    name: "root",
    id: 0,
    home: "/root",
};

pub const ALICE: User = User {
    name: "alice",
    id: 1000,
    home: "/home/alice",
};

impl User {
    pub fn add(self) {
        let Self { name, id, home } = self;
        ROOT.run(&format!(
            "echo {name}:x:{id}:{id}::{home}:/bin/sh >>/etc/passwd
            echo {name}:x:{id}: >>/etc/group
            mkdir -p {home}
            chown {id}:{id} {home}"
        ));
    }

    pub fn command(self, script: &str) -> Command {
        let mut command = Command::new("/bin/sh");
        command
            .args(["-ec", script])
            .uid(self.id)
            .gid(self.id)
            .current_dir(self.home)
            .env_clear()
            .env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin")
            .envs([("HOME", self.home), ("USER", self.name)])
            .stdin(Stdio::null());
        command
    }

    /// Requires success, and returns the output.
    #[track_caller]
    pub fn run(self, script: &str) -> String {
        self.command(script).read().unwrap()
    }
}

pub fn write(path: &str, text: &str) {
    fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

/// Stopped when dropped. Its log is shown if the test is failing.
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// `command` must `exec` the daemon, in the foreground. Returns once it `is_ready`.
    pub fn start(name: &str, mut command: Command, is_ready: impl Fn() -> bool) -> Self {
        let log = Path::new("/var/log").join(name);
        let file = File::create(&log).unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file);
        let child = command.spawn().unwrap();
        let mut daemon = Self { child, log };
        wait_for(name, || {
            assert_eq!(daemon.child.try_wait().unwrap(), None, "{name} ended");
            is_ready().then_some(())
        });
        daemon
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // These fail only if it has gone already.
        if std::thread::panicking() {
            let text = fs::read_to_string(&self.log).unwrap_or_default();
            eprintln!("{}:\n{text}", self.log.display());
            let _ = self.child.kill();
        }
        let _ = kill(
            Pid::from_raw(self.child.id().cast_signed()),
            Signal::SIGTERM,
        );
        let _ = self.child.wait();
    }
}
