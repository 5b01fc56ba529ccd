//! The files of a minimal container image, gathered inside a guest.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use crate::built;
use crate::setup::command::Checked;

const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";

/// Writes a tar of `/bin/{gpuledger-sim,sh,sleep}` and their libraries: an image's one layer, or
/// what `podman import` takes.
pub fn write_layer(archive: &Path) {
    let root = tempfile::tempdir().expect("a temporary directory");
    let place = |path: &str| {
        let place = root.path().join(&path[1..]);
        fs::create_dir_all(place.parent().expect("it is below the root")).expect("a folder");
        place
    };
    let copy = |from: &Path, to| fs::copy(from, place(to)).expect("the guest has the file");
    let libraries = Command::new(LOADER).arg("--list").arg(built::sim()).read();
    let libraries = libraries.expect("the loader lists libraries");
    for word in libraries.split_whitespace() {
        if word.starts_with('/') {
            copy(Path::new(word), word);
        }
    }
    copy(&built::sim(), "/bin/gpuledger-sim");
    copy(Path::new("/bin/busybox"), "/bin/busybox");
    for applet in ["/bin/sh", "/bin/sleep"] {
        symlink("busybox", place(applet)).expect("a link");
    }
    Command::new("tar")
        .arg("-cf")
        .arg(archive)
        .arg("-C")
        .arg(root.path())
        .args(["bin", "lib", "lib64"])
        .run()
        .expect("tar packs the layer");
}
