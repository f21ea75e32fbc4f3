//! Typed access to TOML, in which every error has its line number.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::Hash;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use farblock_fabric::{Size, parse_time};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// A mistake in a configuration file.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{}, line {line}: {message}", file.display())]
pub struct ConfigError {
    pub file: PathBuf,
    pub line: usize,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, ConfigError>;

/// A kind of table: what to call it, and the keys that it may have.
pub struct Section {
    pub name: &'static str,
    pub keys: &'static [&'static str],
}

pub struct Document<'a> {
    file: &'a Path,
    newlines: Vec<usize>,
    sections: &'static [&'static Section],
}

/// A table that has only the keys of its section.
pub struct Table<'a> {
    document: &'a Document<'a>,
    section: &'static Section,
    entries: &'a DeTable<'a>,
    offset: usize,
}

#[derive(Clone, Copy)]
pub struct Field<'a> {
    document: &'a Document<'a>,
    key: &'static str,
    value: &'a Spanned<DeValue<'a>>,
}

/// Values that may appear only once, and the line on which each did.
pub type Unique<T> = HashMap<T, usize>;

impl<'a> Document<'a> {
    pub fn new(file: &'a Path, bytes: &[u8], sections: &'static [&'static Section]) -> Self {
        let newlines = (0..bytes.len()).filter(|&offset| bytes[offset] == b'\n').collect();
        Self { file, newlines, sections }
    }

    pub fn error(&self, offset: usize, message: impl Display) -> ConfigError {
        let (file, line) = (self.file.to_owned(), self.line(offset));
        ConfigError { file, line, message: message.to_string() }
    }

    pub fn table(
        &'a self,
        section: &'static Section,
        entries: &'a DeTable<'a>,
        offset: usize,
    ) -> Result<Table<'a>> {
        let unknown = entries.keys().filter(|key| !section.keys.contains(&&**key.get_ref()));
        match unknown.min_by_key(|key| key.span().start) {
            Some(key) => Err(self.error(key.span().start, self.unknown(section, key.get_ref()))),
            None => Ok(Table { document: self, section, entries, offset }),
        }
    }

    fn unknown(&self, section: &Section, key: &str) -> String {
        let lower = key.to_lowercase();
        let likeness = |known: &str| strsim::jaro_winkler(&lower, known);
        let nearest = section.keys.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let nearest = nearest.unwrap_or(&"");
        let home = self.sections.iter().find(|other| other.keys.contains(&key));
        let hint = home.map(|home| format!(", and `{key}` belongs in {}", home.name));
        let (place, hint) = (section.name, hint.unwrap_or_default());
        format!("unknown key `{key}` in {place}. The nearest known key is `{nearest}`{hint}")
    }

    fn line(&self, offset: usize) -> usize {
        1 + self.newlines.partition_point(|&newline| newline < offset)
    }
}

impl<'a> Table<'a> {
    pub fn get(&self, key: &'static str) -> Option<Field<'a>> {
        debug_assert!(self.section.keys.contains(&key));
        self.entries.get(key).map(|value| Field { document: self.document, key, value })
    }

    pub fn require(&self, key: &'static str) -> Result<Field<'a>> {
        self.get(key).ok_or_else(|| self.error(format!("has no `{key}`. Add it")))
    }

    pub fn optional<T>(
        &self,
        key: &'static str,
        read: impl FnOnce(Field<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// A boolean that is false if it is absent.
    pub fn flag(&self, key: &'static str) -> Result<bool> {
        let Some(field) = self.get(key) else { return Ok(false) };
        field.value.get_ref().as_bool().ok_or_else(|| field.expected("true or false, unquoted"))
    }

    pub fn tables(&self, key: &'static str, section: &'static Section) -> Result<Vec<Table<'a>>> {
        let Some(field) = self.get(key) else { return Ok(Vec::new()) };
        let wrong = || field.error(format!("start each one with a line {}", section.name));
        let items = field.value.get_ref().as_array().ok_or_else(wrong)?;
        let table = |item: &'a Spanned<DeValue<'a>>| {
            let entries = item.get_ref().as_table().ok_or_else(wrong)?;
            self.document.table(section, entries, item.span().start)
        };
        items.iter().map(table).collect()
    }

    /// The file and line of its header.
    pub fn origin(&self) -> String {
        format!("{}, line {}", self.document.file.display(), self.document.line(self.offset))
    }

    pub fn error(&self, predicate: impl Display) -> ConfigError {
        self.document.error(self.offset, format!("this {} {predicate}", self.section.name))
    }
}

impl<'a> Field<'a> {
    pub fn error(self, message: impl Display) -> ConfigError {
        self.document.error(self.value.span().start, format!("{}: {message}", self.key))
    }

    fn expected(self, what: &str) -> ConfigError {
        self.error(format!("give {what}, not this {}", self.value.get_ref().type_str()))
    }

    pub fn text(self) -> Result<&'a str> {
        self.value.get_ref().as_str().ok_or_else(|| self.expected("text in quotes"))
    }

    pub fn parse<T, E: Display>(self, parse: fn(&str) -> std::result::Result<T, E>) -> Result<T> {
        parse(self.text()?).map_err(|error| self.error(error))
    }

    pub fn number<T>(self, range: RangeInclusive<T>) -> Result<T>
    where
        T: TryFrom<u64> + PartialOrd + Display,
    {
        let integer = self.value.get_ref().as_integer();
        let integer = integer.ok_or_else(|| self.expected("a whole number, unquoted"))?;
        let (least, most) = (range.start(), range.end());
        match u64::from_str_radix(integer.as_str(), integer.radix()).map(T::try_from) {
            Ok(Ok(number)) if range.contains(&number) => Ok(number),
            _ => Err(self.error(format!("give a number from {least} to {most}"))),
        }
    }

    /// A number of bytes above zero, with or without a unit.
    pub fn bytes(self) -> Result<u64> {
        match self.value.get_ref() {
            DeValue::Integer(_) => self.number(1..=u64::MAX),
            DeValue::String(_) => match self.parse(str::parse)? {
                Size(0) => Err(self.error("give a size above zero")),
                Size(bytes) => Ok(bytes),
            },
            _ => Err(self.expected("a size such as \"512M\"")),
        }
    }

    /// A number of seconds, or a time with a unit.
    pub fn time(self, seconds: RangeInclusive<u64>) -> Result<Duration> {
        if self.value.get_ref().is_integer() {
            return self.number(seconds).map(Duration::from_secs);
        }
        let (least, most) = seconds.into_inner();
        let time = self.parse(parse_time)?;
        let is_in_range = (Duration::from_secs(least)..=Duration::from_secs(most)).contains(&time);
        is_in_range
            .then_some(time)
            .ok_or_else(|| self.error(format!("give {least} to {most} seconds")))
    }

    /// A path, taken from the folder of the file if it is relative.
    pub fn path(self) -> Result<PathBuf> {
        let text = self.text()?;
        if text.is_empty() || text.contains('\0') {
            return Err(self.error("give a path that is not empty and has no NUL"));
        }
        if text.starts_with("~/") {
            return Err(self.error("~ is not expanded here. Give the full path"));
        }
        let folder = self.document.file.parent().unwrap_or(Path::new("/"));
        Ok(folder.join(text).components().collect())
    }

    pub fn list(self) -> Result<impl Iterator<Item = Field<'a>>> {
        let items = self.value.get_ref().as_array().ok_or_else(|| self.expected("a [list]"))?;
        Ok(items.iter().map(move |value| Field { value, ..self }))
    }

    /// Gives `value` back, or an error if an earlier field in `seen` had the same.
    pub fn unique<T: Clone + Eq + Hash>(self, seen: &mut Unique<T>, value: T) -> Result<T> {
        match seen.insert(value.clone(), self.document.line(self.value.span().start)) {
            Some(line) => Err(self.error(format!(
                "this value is already used on line {line}. Change or remove one of the two"
            ))),
            None => Ok(value),
        }
    }
}
