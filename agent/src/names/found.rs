//! What a lookup gathers, and the attributes that are made from all of it.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use super::keys::*;
use crate::{
    config::{Config, TeamSource},
    identity::{Kind, Workload, is_hex},
    observation::{Names, UNVERIFIED},
};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Default)]
pub struct Found {
    pub names: Names,
    /// Only those that the configuration asks for.
    labels: Labels,
    pub labels_are_unverified: bool,
    pub unverified: Vec<&'static str>,
    /// A source that may know more has failed.
    pub has_failed: bool,
    /// There is nothing more to be learned.
    pub is_complete: bool,
}

impl Found {
    /// `prefix` is that of their attributes.
    pub fn add_labels(&mut self, config: &Config, prefix: &str, labels: &Labels) {
        for (key, value) in labels
            .iter()
            .filter(|(key, value)| config.needs_label(key) && !value.is_empty())
        {
            if config.labels.contains(key) {
                self.names.add(format!("{prefix}{key}"), value);
            }
            self.labels
                .entry(key.clone())
                .or_insert_with(|| crate::identity::printable(value));
        }
    }

    /// From a reference such as `registry:5000/team/image:tag@sha256:…`.
    pub fn add_image(&mut self, reference: &str) {
        let is_an_id = reference.starts_with("sha256:") || is_hex(reference, 64);
        if is_an_id || self.names.has(IMAGE) {
            return;
        }
        let tagged = reference.split('@').next().unwrap_or_default();
        let (name, tag) = tagged
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
            .unwrap_or((tagged, ""));
        self.names.add(IMAGE, name);
        self.names.add("container.image.tags", tag);
    }

    pub fn add_user(&mut self, host_root: &Path, uid: u32) {
        self.names.add(USER_ID, &uid.to_string());
        if let Some([name, _]) = account(host_root, uid).filter(|_| !self.names.has(USER)) {
            self.names.add(USER, &name);
        }
    }

    pub fn is_named(&self) -> bool {
        self.names.has(POD_CONTAINER) || self.names.has(CONTAINER)
    }

    /// `is_final` is false while sockets are still to be asked.
    pub fn finish(&self, config: &Config, workload: &Workload, is_final: bool) -> Names {
        let mut names = self.names.clone();
        let name = |key| self.names.get(key);
        match (workload.kind, name(POD), name(SLURM_JOB)) {
            (Kind::SlurmJob, _, Some(job)) => names.add(SERVICE, &format!("slurm-{job}")),
            (Kind::SlurmJob, ..) => {}
            (_, Some(pod), _) => {
                names.add(SERVICE, pod);
                names.add("service.namespace", name(NAMESPACE).unwrap_or_default());
            }
            _ => names.add(SERVICE, name(CONTAINER).or(name(VM)).unwrap_or_default()),
        }
        if !is_final {
            return names;
        }
        let mut unverified = self.unverified.clone();
        if let Some((team, is_unverified)) = self.team(config) {
            names.add(
                TEAM,
                config.team_rename.get(team).map_or(team, String::as_str),
            );
            unverified.extend(is_unverified.then_some(TEAM));
        }
        names.add(UNVERIFIED, &unverified.join(","));
        names
    }

    /// With whether it is unverified. A team can't be changed later, so none is given while a
    /// source that comes earlier in the list may still turn up.
    fn team(&self, config: &Config) -> Option<(&str, bool)> {
        for source in &config.team_from {
            let by_name = |key| {
                self.names
                    .get(key)
                    .map(|value| (value, self.unverified.contains(&key)))
            };
            let team = match source {
                TeamSource::Label(key) => self
                    .labels
                    .get(key)
                    .map(|value| (&**value, self.labels_are_unverified)),
                TeamSource::Namespace => by_name(NAMESPACE),
                TeamSource::Account => by_name(ACCOUNT),
                TeamSource::User => by_name(USER),
            };
            let may_come =
                self.has_failed && matches!(source, TeamSource::Label(_) | TeamSource::Namespace);
            if team.is_some() || may_come {
                return team;
            }
        }
        None
    }
}

/// A user's name and home. The name service is not asked, since it may use the network.
pub fn account(host_root: &Path, uid: u32) -> Option<[String; 2]> {
    let lines = BufReader::new(File::open(host_root.join("etc/passwd")).ok()?).split(b'\n');
    lines.map_while(Result::ok).find_map(|line| {
        let line = String::from_utf8_lossy(&line);
        let fields: Vec<_> = line
            .trim_start_matches('\u{feff}')
            .trim()
            .split(':')
            .collect();
        (fields.get(2)?.parse() == Ok(uid))
            .then(|| [fields[0], fields.get(5).unwrap_or(&"")].map(str::to_owned))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_split_into_name_and_tag() {
        let of = |reference| {
            let mut found = Found::default();
            found.add_image(reference);
            found
                .names
                .iter()
                .map(|(_, value)| value.to_owned())
                .collect::<Vec<_>>()
        };
        assert_eq!(
            of("localhost:5000/a/b:1.2@sha256:ab"),
            ["localhost:5000/a/b", "1.2"]
        );
        assert_eq!(of("localhost:5000/a@sha256:ab"), ["localhost:5000/a"]);
        assert_eq!(of("sha256:ab"), [""; 0]);
    }
}
