//! Runs other programs, with errors that name the command.

use std::env;
use std::ffi::OsStr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Ways to run a command that must succeed.
pub trait Checked {
    /// Runs it with its output shown.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns its standard output, trimmed.
    fn read(&mut self) -> Result<String>;
}

impl Checked for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot start `{}`", describe(self)))?;
        ensure!(
            output.status.success(),
            "`{}` failed ({})",
            describe(self),
            output.status
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

fn describe(command: &Command) -> String {
    let mut words = vec![command.get_program()];
    words.extend(command.get_args());
    words.join(OsStr::new(" ")).to_string_lossy().into_owned()
}

/// Cargo, in the root of the checkout.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(crate::workspace_root());
    // Cargo describes the running package in these. Build scripts (ring's) watch them, so passing
    // them on would rebuild everything whenever the caller changes.
    for (name, _) in env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_BIN_", "OUT_DIR"];
        if prefixes
            .iter()
            .any(|p| name.to_string_lossy().starts_with(p))
        {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The words to put before a command so that it runs as root with this environment: none for root.
pub fn root_prefix(purpose: &str) -> Result<&'static [&'static str]> {
    if rustix::process::geteuid().is_root() {
        return Ok(&[]);
    }
    const SUDO: &[&str] = &["sudo", "--preserve-env"];
    let allowed = Command::new(SUDO[0]).args(&SUDO[1..]).arg("true").status();
    ensure!(
        allowed.is_ok_and(|status| status.success()),
        "root is needed to {purpose}, and `sudo --preserve-env` does not work for this user: \
         set up sudo, or run this as root"
    );
    Ok(SUDO)
}

/// `program`, run as root.
pub fn as_root(program: &str, purpose: &str) -> Result<Command> {
    let words = [root_prefix(purpose)?, &[program]].concat();
    let mut command = Command::new(words[0]);
    command.args(&words[1..]);
    Ok(command)
}
