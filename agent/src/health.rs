//! What the agent reports about itself.

#[derive(Debug, Default)]
pub struct Health {
    /// Each source, with the reason if it is not working.
    pub sources: Vec<(&'static str, Option<&'static str>)>,
    pub source_failures: Vec<(&'static str, u64)>,
    /// A source of names is failing.
    pub may_name_late: bool,
    /// How many of each thing have been dropped since the start.
    pub dropped: Vec<(&'static str, u64)>,
    pub nvml_restarts: u64,
    pub unreadable_gpus: u64,
}
