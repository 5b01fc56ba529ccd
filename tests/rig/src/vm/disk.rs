//! A root disk for a guest with [`Software`]: runtimes can't `pivot_root` out of an initramfs.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::initramfs::Initramfs;
use super::software::{Software, merge_usr};
use crate::setup::command::Checked;

const PASSWD: &str = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n";
const GROUP: &str = "root:x:0:\nnogroup:x:65534:\n";

/// Makes an ext4 image. Where `files` has a library that `software` has too, the latter stays.
pub(super) fn make(software: &[Software], files: &Initramfs, image: &Path) -> Result<()> {
    let root = TempDir::new()?;
    merge_usr(root.path())?;
    for one in software {
        lay(&one.fetch()?, &["--exclude=./usr/share/doc"], root.path())?;
    }
    lay(files.tree(), &["--dereference"], root.path())?;
    for dir in ["etc", "var/lib", "var/log", "var/tmp"] {
        fs::create_dir_all(root.path().join(dir))?;
    }
    fs::write(root.path().join("etc/passwd"), PASSWD)?;
    fs::write(root.path().join("etc/group"), GROUP)?;
    Command::new("/sbin/mke2fs")
        .args(["-q", "-t", "ext4", "-O", "^has_journal", "-d"])
        .args([root.path(), image])
        .arg("8G")
        .read()
        .map(drop)
}

fn lay(tree: &Path, options: &[&str], root: &Path) -> Result<()> {
    let pipeline = r#"tar -c -C "$1" "${@:3}" . |
        tar -x -C "$2" --no-same-owner --keep-directory-symlink --skip-old-files"#;
    Command::new("bash")
        .args(["-o", "pipefail", "-c", pipeline, "bash"])
        .args([tree, root])
        .args(options)
        .run()
}
