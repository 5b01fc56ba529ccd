//! A workload's names. Back ends key series on `service.*`, so those stay as they were first
//! shown, and a later name only adds to the rest.

use std::sync::Arc;

use crate::observation::Names;

#[derive(Clone, Default)]
pub struct Naming {
    names: Arc<Names>,
    is_shown: bool,
}

fn is_key(name: &str) -> bool {
    name.starts_with("service.")
}

impl Naming {
    /// Returns whether that added to what has been shown.
    pub fn learn(&mut self, more: &Arc<Names>) -> bool {
        let is_wanted = |name: &str| !(self.is_shown && is_key(name));
        if !more
            .iter()
            .any(|(name, _)| is_wanted(name) && !self.names.has(name))
        {
            return false;
        }
        let mut names = Names::clone(&self.names);
        names.add_from(more, is_wanted);
        // As a rule the source has the same, and one copy serves both.
        self.names = if names == **more {
            more.clone()
        } else {
            Arc::new(names)
        };
        self.is_shown
    }

    pub fn show(&mut self) -> Arc<Names> {
        self.is_shown = true;
        self.names.clone()
    }

    /// What must be kept of a workload that has left. The rest is looked up again if it returns.
    pub fn essence(&self) -> Self {
        let mut names = Names::default();
        names.add_from(&self.names, is_key);
        Self {
            names: Arc::new(names),
            is_shown: self.is_shown,
        }
    }
}
