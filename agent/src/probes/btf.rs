//! Finds structure members and enum values in the kernel's BTF.
//!
//! aya keeps members private, and the crates that give them build a graph of all types, some
//! 60 MB. This keeps one offset for each type.

const MAGIC: u16 = 0xeb9f;
/// Anonymous structs and unions nest no deeper in any kernel.
const MAX_NESTING: usize = 8;

const INT: u32 = 1;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FUNC_PROTO: u32 = 13;
const VAR: u32 = 14;
const DATASEC: u32 = 15;
const DECL_TAG: u32 = 17;
const ENUM64: u32 = 19;

pub struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// Where each type starts in `types`, from id 1 on.
    starts: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Type {
    name: u32,
    kind: u32,
    entries: usize,
    /// Members' offsets share their word with a bitfield size.
    has_bitfields: bool,
    body: usize,
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        if u16::from_ne_bytes(*bytes.first_chunk()?) != MAGIC {
            return None;
        }
        let field = |at| word(bytes, at).map(|value| value as usize);
        let section = |at| bytes.get(field(4)? + field(at)?..)?.get(..field(at + 4)?);
        let mut btf = Self {
            types: section(8)?,
            strings: section(16)?,
            starts: Vec::new(),
        };
        let mut at = 0;
        while at < btf.types.len() {
            let next = btf.type_at(at)?;
            btf.starts.push(at);
            at = next.body
                + match next.kind {
                    INT | VAR | DECL_TAG => 4,
                    ARRAY => 12,
                    ENUM | FUNC_PROTO => 8 * next.entries,
                    STRUCT | UNION | DATASEC | ENUM64 => 12 * next.entries,
                    _ => 0,
                };
        }
        Some(btf)
    }

    /// The byte offset of a member, also through anonymous structs and unions.
    pub fn offset(&self, structure: &str, member: &str) -> Option<u32> {
        self.named(STRUCT, structure)
            .find_map(|found| self.bit_offset(found, member, 0))
            .map(|bits| bits / 8)
    }

    pub fn enum_value(&self, enumeration: &str, variant: &str) -> Option<u32> {
        let found = self.named(ENUM, enumeration).next()?;
        (0..found.entries)
            .map(|index| found.body + 8 * index)
            .find(|&at| word(self.types, at).is_some_and(|name| self.is_named(name, variant)))
            .and_then(|at| word(self.types, at + 4))
    }

    fn bit_offset(&self, within: Type, member: &str, nesting: usize) -> Option<u32> {
        if !matches!(within.kind, STRUCT | UNION) || nesting > MAX_NESTING {
            return None;
        }
        (0..within.entries).find_map(|index| {
            let field = |at| word(self.types, within.body + 12 * index + at);
            let (name, id) = (field(0)?, field(4)? as usize);
            let bits = if within.has_bitfields {
                field(8)? & 0xff_ffff
            } else {
                field(8)?
            };
            if name != 0 {
                return self.is_named(name, member).then_some(bits);
            }
            let inner = self.type_at(*self.starts.get(id.checked_sub(1)?)?)?;
            self.bit_offset(inner, member, nesting + 1)?
                .checked_add(bits)
        })
    }

    fn named(&self, kind: u32, name: &str) -> impl Iterator<Item = Type> {
        let types = self.starts.iter().filter_map(|&at| self.type_at(at));
        types.filter(move |found| found.kind == kind && self.is_named(found.name, name))
    }

    fn type_at(&self, at: usize) -> Option<Type> {
        let info = word(self.types, at + 4)?;
        Some(Type {
            name: word(self.types, at)?,
            kind: (info >> 24) & 0x1f,
            entries: (info & 0xffff) as usize,
            has_bitfields: info >> 31 != 0,
            body: at + 12,
        })
    }

    fn is_named(&self, string: u32, name: &str) -> bool {
        let rest = self
            .strings
            .get(string as usize..)
            .and_then(|text| text.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }
}
