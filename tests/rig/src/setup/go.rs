//! A `go` command that fetches whichever toolchain a module asks for.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::command::Checked;
use super::suite::Suite;
use super::{apt, cache};

/// The first Go 1.x that can fetch another toolchain.
const OLDEST_MINOR: u32 = 21;
/// The Go of Debian 13, which also runs on Debian 12.
const DEBIAN_VERSION: &str = "1.24";

/// The machine's own Go if it is new enough, else Debian's, unpacked into the cache.
pub fn command() -> Result<Command> {
    apt::install(&["ca-certificates"])?;
    let mut go = if installed_minor().is_some_and(|minor| minor >= OLDEST_MINOR) {
        Command::new("go")
    } else {
        let mut go = Command::new(from_debian()?);
        go.env_remove("GOROOT");
        go
    };
    go.env("GOTOOLCHAIN", "auto");
    Ok(go)
}

fn installed_minor() -> Option<u32> {
    let version = Command::new("go").args(["env", "GOVERSION"]).read().ok()?;
    version
        .strip_prefix("go1.")?
        .split(|c: char| !c.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}

fn from_debian() -> Result<PathBuf> {
    let dir = cache::entry(&format!("go-{DEBIAN_VERSION}"), |dir| {
        let [go, src] = ["go", "src"].map(|part| format!("golang-{DEBIAN_VERSION}-{part}"));
        Suite::open("trixie", "main")?.unpack(&[&go, &src], dir)
    })?;
    Ok(dir.join(format!("usr/lib/go-{DEBIAN_VERSION}/bin/go")))
}
