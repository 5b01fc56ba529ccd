//! The TOML file.

use std::{fs::File, io::Read, ops::Range, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{Config, KEYS, Problem, Setter, nearest, not_a_switch};
use crate::identity::printable;

const MAX_BYTES: usize = 256 << 10;

type Located = (Range<usize>, Problem);

pub fn read(path: &Path, config: &mut Config) -> Result<()> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| {
            format!("cannot read the configuration {name}; correct --config or GPULEDGER_CONFIG")
        })?;
    ensure!(
        bytes.len() <= MAX_BYTES,
        "{name} is over 256 KiB; is it the configuration file?"
    );
    let text = decode(&bytes)
        .with_context(|| format!("{name} is not text that can be read; save it as UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}');
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let syntax = |error: toml::de::Error| {
        (
            error.span().unwrap_or_default(),
            format!("this is not valid TOML: {}", error.message()),
        )
    };
    let applied = DeTable::parse(&text)
        .map_err(syntax)
        .and_then(|table| apply("", table.get_ref(), config));
    applied.map_err(|(span, problem)| {
        let line = 1 + text
            .bytes()
            .take(span.start)
            .filter(|&byte| byte == b'\n')
            .count();
        anyhow!("{name}, line {line}: {}", printable(&problem))
    })
}

/// Windows's tools write UTF-16, with a mark that says so.
fn decode(bytes: &[u8]) -> Option<String> {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes.to_owned()).ok(),
    };
    String::from_utf16(
        &bytes
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(unit)
            .collect::<Vec<_>>(),
    )
    .ok()
}

fn apply(prefix: &str, table: &DeTable, config: &mut Config) -> Result<(), Located> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    for (written, value) in entries {
        let key = format!(
            "{prefix}{}",
            written.get_ref().to_ascii_lowercase().replace('-', "_")
        );
        let as_prefix = format!("{key}.");
        let inner = KEYS
            .iter()
            .map(|(known, ..)| *known)
            .find(|known| known.starts_with(&as_prefix));
        match (
            KEYS.iter().find(|(known, ..)| *known == key),
            value.get_ref(),
            inner,
        ) {
            (Some(&(.., setter)), ..) => set(setter, value, config)
                .map_err(|(span, problem)| (span, format!("`{key}`: {problem}")))?,
            (None, DeValue::Table(table), Some(_)) => apply(&as_prefix, table, config)?,
            (None, _, Some(inner)) => {
                return Err((
                    written.span(),
                    format!("`{key}` is a table; did you mean `{inner}`?"),
                ));
            }
            (None, value, None) => {
                let keys = KEYS.map(|(known, ..)| known);
                let tables = keys
                    .into_iter()
                    .filter_map(|known| Some(known.split_once('.')?.0));
                let meant = nearest(
                    &key,
                    keys.into_iter().chain(tables.filter(|_| value.is_table())),
                );
                return Err((
                    written.span(),
                    format!("unknown key `{key}`; did you mean `{meant}`?"),
                ));
            }
        }
    }
    Ok(())
}

fn set(setter: Setter, value: &Spanned<DeValue>, config: &mut Config) -> Result<(), Located> {
    let text = |value: &Spanned<DeValue>| {
        let text = value.get_ref().as_str().map(|text| text.trim().to_owned());
        text.ok_or((value.span(), "give text in quotes".to_owned()))
    };
    let outcome = match (setter, value.get_ref()) {
        (Setter::Switch(switch), DeValue::Boolean(is_on)) => {
            *switch(config) = *is_on;
            Ok(())
        }
        (Setter::List(set), DeValue::Array(items)) => {
            set(config, items.iter().map(text).collect::<Result<_, _>>()?)
        }
        (Setter::Table(table), DeValue::Table(entries)) => {
            for (key, value) in entries {
                table(config).insert(key.get_ref().to_string(), text(value)?);
            }
            Ok(())
        }
        (_, DeValue::String(text)) => config.set_text(setter, text.trim()),
        (Setter::Switch(_), DeValue::Integer(number)) => Err(not_a_switch(number.as_str())),
        (Setter::Switch(_), _) => Err("give true or false".to_owned()),
        (Setter::Text(_), DeValue::Integer(number)) => Err(format!(
            "give text in quotes; for a time, did you mean \"{}s\"?",
            number.as_str()
        )),
        (Setter::Text(_), _) => Err("give text in quotes".to_owned()),
        (Setter::List(_), _) => Err("give a list, such as [\"a\", \"b\"]".to_owned()),
        (Setter::Table(_), _) => config.set_text(setter, ""),
    };
    outcome.map_err(|problem| (value.span(), problem))
}
