//! What every step of the check works with.

use anyhow::{Result, bail};

use crate::card::Card;
use crate::installation::Installation;
use crate::nvml;
use crate::scratch::Scratch;

pub struct Site<'a> {
    pub installation: Installation,
    pub card: Card<'a>,
    pub scratch: Scratch,
}

impl Site<'_> {
    /// Fails if anyone else has come, so that the check gets out of their way.
    pub fn require_only(&self, is_ours: impl Fn(&u32) -> bool) -> Result<()> {
        match nvml::holders(&self.card.device)?
            .into_keys()
            .find(|pid| !is_ours(pid))
        {
            Some(pid) => bail!("pid {pid} has begun to use the card, so the check stops"),
            None => Ok(()),
        }
    }
}
