//! The agent's settings. A flag beats a variable, which beats the file.

mod file;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};

use crate::cli;

const DEFAULT_INTERVAL: Duration = Duration::from_secs(10);
const MAX_LABELS: usize = 32;

#[derive(Debug)]
pub struct Config {
    /// By the file alone, since OpenTelemetry's variable comes between it and the next.
    file_interval: Option<Duration>,
    interval: Option<Duration>,
    pub output: Option<PathBuf>,
    pub driver_root: PathBuf,
    pub host_root: PathBuf,
    pub idle_after: Duration,
    pub labels: Vec<String>,
    pub team_from: Vec<TeamSource>,
    pub team_rename: BTreeMap<String, String>,
    pub probes: bool,
    pub gpm: bool,
    pub sockets: bool,
    pub environments: bool,
    pub cri_sockets: Vec<PathBuf>,
    pub docker_sockets: Vec<PathBuf>,
    pub kubelet_sockets: Vec<PathBuf>,
    pub slurm_gpus: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TeamSource {
    Label(String),
    Namespace,
    Account,
    User,
}

/// What is wrong with a value, and its fix.
type Problem = String;
type Set<Value> = fn(&mut Config, Value) -> Result<(), Problem>;

/// How a key takes its value.
#[derive(Clone, Copy)]
enum Setter {
    Text(for<'a> fn(&mut Config, &'a str) -> Result<(), Problem>),
    Switch(fn(&mut Config) -> &mut bool),
    List(Set<Vec<String>>),
    Table(fn(&mut Config) -> &mut BTreeMap<String, String>),
}

/// Each key of the file, and whether a variable sets it too.
const KEYS: [(&str, bool, Setter); 16] = [
    (
        "interval",
        true,
        Setter::Text(|config, text| set(&mut config.interval, cli::interval(text).map(Some))),
    ),
    (
        "output",
        true,
        Setter::Text(|config, text| set(&mut config.output, Ok(Some(text.into())))),
    ),
    (
        "driver_root",
        true,
        Setter::Text(|config, text| set(&mut config.driver_root, Ok(text.into()))),
    ),
    (
        "host_root",
        true,
        Setter::Text(|config, text| set(&mut config.host_root, cli::directory(text))),
    ),
    (
        "idle_after",
        true,
        Setter::Text(|config, text| set(&mut config.idle_after, cli::duration(text))),
    ),
    ("labels", true, Setter::List(set_labels)),
    ("team.from", true, Setter::List(set_team_from)),
    (
        "team.rename",
        false,
        Setter::Table(|config| &mut config.team_rename),
    ),
    ("probes", true, Setter::Switch(|config| &mut config.probes)),
    ("gpm", true, Setter::Switch(|config| &mut config.gpm)),
    (
        "sockets",
        true,
        Setter::Switch(|config| &mut config.sockets),
    ),
    (
        "environments",
        true,
        Setter::Switch(|config| &mut config.environments),
    ),
    (
        "extra_sockets.cri",
        false,
        Setter::List(|config, list| set(&mut config.cri_sockets, sockets(list))),
    ),
    (
        "extra_sockets.docker",
        false,
        Setter::List(|config, list| set(&mut config.docker_sockets, sockets(list))),
    ),
    (
        "extra_sockets.kubelet",
        false,
        Setter::List(|config, list| set(&mut config.kubelet_sockets, sockets(list))),
    ),
    ("slurm.gpus", false, Setter::List(set_slurm_gpus)),
];

impl Default for Config {
    fn default() -> Self {
        Self {
            file_interval: None,
            interval: None,
            output: None,
            driver_root: "/".into(),
            host_root: "/".into(),
            idle_after: Duration::from_secs(60),
            labels: Vec::new(),
            team_from: Vec::new(),
            team_rename: BTreeMap::new(),
            probes: true,
            gpm: true,
            sockets: true,
            environments: true,
            cri_sockets: Vec::new(),
            docker_sockets: Vec::new(),
            kubelet_sockets: Vec::new(),
            slurm_gpus: Vec::new(),
        }
    }
}

impl Config {
    pub fn load(flags: &cli::Run) -> Result<Self> {
        let mut config = Self::default();
        if let Some(path) = flags
            .config
            .clone()
            .or(variable("GPULEDGER_CONFIG")?.map(PathBuf::from))
        {
            file::read(&path, &mut config)?;
            config.file_interval = config.interval.take();
        }
        for (key, _, setter) in KEYS.iter().filter(|(_, has_variable, _)| *has_variable) {
            let name = format!("GPULEDGER_{}", key.replace('.', "_").to_ascii_uppercase());
            if let Some(text) = variable(&name)? {
                config
                    .set_text(*setter, &text)
                    .map_err(|problem| anyhow!("{name}={text:?}: {problem}"))?;
            }
        }
        config.follow(flags)?;
        Ok(config)
    }

    fn follow(&mut self, flags: &cli::Run) -> Result<()> {
        let lists: [(_, _, Set<_>); 2] = [
            ("--labels", &flags.labels, set_labels),
            ("--team-from", &flags.team_from, set_team_from),
        ];
        for (flag, given, set) in lists.into_iter().filter(|(_, given, _)| !given.is_empty()) {
            self.set_text(Setter::List(set), &given.join(","))
                .map_err(|problem| anyhow!("{flag}: {problem}"))?;
        }
        self.interval = flags.interval.or(self.interval);
        self.output = flags.output.clone().or(self.output.take());
        self.idle_after = flags.idle_after.unwrap_or(self.idle_after);
        for (flag, root) in [
            (&flags.driver_root, &mut self.driver_root),
            (&flags.host_root, &mut self.host_root),
        ] {
            if let Some(path) = flag {
                root.clone_from(path);
            }
        }
        self.probes &= !flags.no_probes;
        self.gpm &= !flags.no_gpm;
        self.sockets &= !flags.no_sockets;
        self.environments &= !flags.no_environments;
        Ok(())
    }

    fn set_text(&mut self, setter: Setter, text: &str) -> Result<(), Problem> {
        match setter {
            Setter::Text(set) => set(self, text),
            Setter::List(set) => {
                let items = text
                    .split(',')
                    .map(str::trim)
                    .filter(|item| !item.is_empty());
                set(self, items.map(str::to_owned).collect())
            }
            Setter::Switch(switch) => {
                let is_on = text.to_ascii_lowercase().parse();
                *switch(self) = is_on.map_err(|_| not_a_switch(text))?;
                Ok(())
            }
            Setter::Table(_) => Err("give a table, such as { old = \"new\" }".to_owned()),
        }
    }

    pub fn interval(&self, by_otel_variable: Option<Duration>) -> Duration {
        self.interval
            .or(by_otel_variable)
            .or(self.file_interval)
            .unwrap_or(DEFAULT_INTERVAL)
    }

    /// Whether the label is exported, or decides the team.
    pub fn needs_label(&self, key: &str) -> bool {
        self.labels.iter().any(|label| label == key)
            || self
                .team_from
                .iter()
                .any(|source| matches!(source, TeamSource::Label(label) if label == key))
    }
}

/// Empty means unset, as it does for OpenTelemetry's.
fn variable(name: &str) -> Result<Option<String>> {
    let Some(value) = std::env::var_os(name) else {
        return Ok(None);
    };
    let text = value
        .to_str()
        .with_context(|| format!("{name} is not UTF-8; correct it or unset it"))?;
    Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty()))
}

fn set<T>(place: &mut T, value: Result<T, &str>) -> Result<(), Problem> {
    *place = value?;
    Ok(())
}

fn set_labels(config: &mut Config, labels: Vec<String>) -> Result<(), Problem> {
    if labels.len() > MAX_LABELS {
        return Err(format!("give at most {MAX_LABELS} labels"));
    }
    if let Some(bad) = labels.iter().find(|label| !is_label(label)) {
        return Err(format!(
            "{bad:?} is no label's key; give each key in full, such as \"team\""
        ));
    }
    config.labels = labels;
    Ok(())
}

fn is_label(key: &str) -> bool {
    (1..=317).contains(&key.len())
        && key
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "-_./".contains(letter))
}

fn set_team_from(config: &mut Config, sources: Vec<String>) -> Result<(), Problem> {
    let parse = |text: &String| {
        let (kind, label) = text
            .split_once(':')
            .map_or((&**text, None), |(kind, label)| (kind, Some(label.trim())));
        match (&*kind.to_ascii_lowercase(), label) {
            ("label", Some(label)) if is_label(label) => Ok(TeamSource::Label(label.to_owned())),
            ("namespace", None) => Ok(TeamSource::Namespace),
            ("account", None) => Ok(TeamSource::Account),
            ("user", None) => Ok(TeamSource::User),
            (kind, _) => {
                let as_label = format!(
                    "label:{}",
                    label.filter(|label| is_label(label)).unwrap_or("KEY")
                );
                let nearest = if label.is_some() {
                    "label"
                } else {
                    nearest(kind, ["label", "namespace", "account", "user"])
                };
                let nearest = if nearest == "label" {
                    &as_label
                } else {
                    nearest
                };
                Err(format!(
                    "{text:?} is no source of a team; did you mean `{nearest}`? Give label:KEY, namespace, account or user"
                ))
            }
        }
    };
    if sources.len() > MAX_LABELS {
        return Err(format!("give at most {MAX_LABELS} sources"));
    }
    config.team_from = sources.iter().map(parse).collect::<Result<_, _>>()?;
    Ok(())
}

fn set_slurm_gpus(config: &mut Config, gpus: Vec<String>) -> Result<(), Problem> {
    let is_uuid = |gpu: &str| {
        gpu.get(..4)
            .is_some_and(|start| ["GPU-", "MIG-"].contains(&&*start.to_ascii_uppercase()))
    };
    if let Some(bad) = gpus.iter().find(|gpu| !is_uuid(gpu)) {
        return Err(format!(
            "{bad:?} is no UUID; give them as `nvidia-smi -L` shows them, GPU-… or MIG-…"
        ));
    }
    config.slurm_gpus = gpus;
    Ok(())
}

fn sockets(list: Vec<String>) -> Result<Vec<PathBuf>, &'static str> {
    let path = |text: &String| {
        text.strip_prefix("unix://")
            .unwrap_or(text)
            .strip_prefix('/')
            .map(PathBuf::from)
    };
    list.iter()
        .map(path)
        .collect::<Option<_>>()
        .ok_or("give each socket's whole path on the host, such as \"/run/crio/crio.sock\"")
}

fn not_a_switch(text: &str) -> Problem {
    let meant = match &*text.to_ascii_lowercase() {
        "0" | "no" | "off" => "false",
        "1" | "yes" | "on" => "true",
        other => nearest(other, ["true", "false"]),
    };
    format!("give true or false; did you mean `{meant}`?")
}

fn nearest<'a>(given: &str, valid: impl IntoIterator<Item = &'a str>) -> &'a str {
    let given = &given[..given.floor_char_boundary(100)];
    let likeness = |valid: &str| {
        // A key may be right but for its table.
        let last = |key: &'_ str| key.rsplit('.').next().unwrap_or_default().to_owned();
        strsim::jaro_winkler(given, valid)
            .max(0.99 * strsim::jaro_winkler(&last(given), &last(valid)))
    };
    valid
        .into_iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_has_every_key() {
        let manual = include_str!("../../../docs/configuration.md");
        for (key, ..) in super::KEYS {
            let last = key.rsplit('.').next().unwrap();
            assert!(
                manual.contains(&format!("`{key}`")) || manual.contains(&format!("`.{last}`")),
                "{key}"
            );
        }
    }
}
