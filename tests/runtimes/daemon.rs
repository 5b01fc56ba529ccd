//! A daemon in a guest, whose log is shown if the test fails.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

const SHOWN_LINES: usize = 20;

/// Dropping it kills it, as a crash would.
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    pub fn start(command: &mut Command) -> Self {
        let log = Path::new("/var/log")
            .join(command.get_program())
            .with_extension("log");
        let file = File::create(&log).unwrap();
        command
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file);
        Self {
            child: command.spawn().unwrap(),
            log,
        }
    }

    #[track_caller]
    pub fn assert_is_running(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "{:?}", self.log);
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Both fail only if it has been reaped already.
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = fs::read_to_string(&self.log).unwrap_or_default();
            let lines = Vec::from_iter(log.lines());
            for line in &lines[lines.len().saturating_sub(SHOWN_LINES)..] {
                eprintln!("{}: {line:.300}", self.log.display());
            }
        }
    }
}
