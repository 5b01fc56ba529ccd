//! Protobuf's wire format, by field number.

use super::Labels;

#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    pub fn new() -> Self {
        Self::default()
    }

    /// As in proto3, a zero is left out.
    pub fn number(self, field: u64, value: u64) -> Self {
        match value {
            0 => self,
            _ => self.varint(field << 3).varint(value),
        }
    }

    /// A string, bytes or a message.
    pub fn with(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        let value = value.as_ref();
        let mut message = self.varint(field << 3 | 2).varint(value.len() as u64);
        message.0.extend(value);
        message
    }

    pub fn each(self, field: u64, values: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        let values = values.into_iter();
        values.fold(self, |message, value| message.with(field, value))
    }

    pub fn map(self, field: u64, pairs: &Labels) -> Self {
        let entry = |(key, value)| Self::new().with(1, key).with(2, value);
        self.each(field, pairs.iter().map(entry))
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A request's fields. What is absent reads as its default.
pub struct Fields<'a>(Vec<(u64, u64, &'a [u8])>);

impl<'a> Fields<'a> {
    pub fn of(mut bytes: &'a [u8]) -> Self {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let (key, number) = (varint(&mut bytes), varint(&mut bytes));
            let length = match key & 7 {
                0 => 0,
                2 => number as usize,
                other => panic!("no request has wire type {other}"),
            };
            let content = bytes.split_off(..length).expect("a whole field");
            fields.push((key >> 3, number, content));
        }
        Self(fields)
    }

    fn all(&self, field: u64) -> impl Iterator<Item = &(u64, u64, &'a [u8])> {
        self.0.iter().filter(move |found| found.0 == field)
    }

    pub fn has(&self, field: u64) -> bool {
        self.all(field).next().is_some()
    }

    pub fn number(&self, field: u64) -> u64 {
        self.all(field).last().map_or(0, |found| found.1)
    }

    fn bytes(&self, field: u64) -> &'a [u8] {
        self.all(field).last().map_or(&[], |found| found.2)
    }

    pub fn text(&self, field: u64) -> &'a str {
        str::from_utf8(self.bytes(field)).expect("a string is UTF-8")
    }

    pub fn message(&self, field: u64) -> Self {
        Self::of(self.bytes(field))
    }

    pub fn messages(&self, field: u64) -> impl Iterator<Item = Self> {
        self.all(field).map(|found| Self::of(found.2))
    }

    pub fn pairs(&self, field: u64) -> impl Iterator<Item = (&'a str, &'a str)> {
        let entries = self.messages(field);
        entries.map(|entry| (entry.text(1), entry.text(2)))
    }
}

fn varint(bytes: &mut &[u8]) -> u64 {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first().expect("a whole varint");
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    value
}
