//! Gets a fresh Debian machine ready: packages, cached tools, and the commands that fetch them.

pub mod apt;
pub mod cache;
pub mod command;
pub mod go;
pub mod suite;
