//! Changing the text of a configuration, and leaving the rest of it as its author wrote it.

#[cfg(test)]
mod tests;

use anyhow::{Context, Result, bail};
use farblock_target_api::Keys;
use serde_json::Value as Json;
use toml_edit::visit_mut::{VisitMut, visit_table_mut};
use toml_edit::{Array, ArrayOfTables, DocumentMut, InlineTable, Item, TableLike, Value};

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// A table of the configuration, by its index among its kind. One past the last is a new table.
#[derive(Clone, Copy, Debug)]
pub enum Table {
    Listener(usize),
    Referral(usize),
    Pool(usize),
    DefinedHost(usize),
    Subsystem(usize),
    Host { subsystem: usize, index: usize },
    Namespace { subsystem: usize, index: usize },
}

#[derive(Clone, Debug)]
pub enum Edit {
    Set(Table, Keys),
    Remove(Table),
}

pub(super) fn apply(text: &str, edits: &[Edit]) -> Result<String> {
    let body = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    let mut document: DocumentMut = body.parse()?;
    let before = document.to_string();
    for edit in edits {
        match edit {
            Edit::Set(table, keys) => set(&mut document, *table, keys)?,
            Edit::Remove(table) => remove(&mut document, *table)?,
        }
    }
    let mut after = document.to_string();
    if after == before {
        return Ok(text.to_owned());
    } else if body.contains("\r\n") {
        after = after.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    Ok(text[..text.len() - body.len()].to_owned() + &after)
}

/// The array that holds `table`, created if need be, and the table's index in it.
fn array_of(document: &mut DocumentMut, table: Table) -> Result<(&mut Item, usize)> {
    let (subsystem, key, index) = match table {
        Table::Listener(index) => (None, "listener", index),
        Table::Referral(index) => (None, "referral", index),
        Table::Pool(index) => (None, "pool", index),
        Table::DefinedHost(index) => (None, "host", index),
        Table::Subsystem(index) => (None, "subsystem", index),
        Table::Host { subsystem, index } => (Some(subsystem), "host", index),
        Table::Namespace { subsystem, index } => (Some(subsystem), "namespace", index),
    };
    let (parent, is_inline) = match subsystem {
        None => (document.as_table_mut() as &mut dyn TableLike, false),
        Some(subsystem) => {
            let all =
                document.as_table_mut().get_mut("subsystem").context("it has no subsystem")?;
            let is_inline = all.is_array();
            (element(all, subsystem)?, is_inline)
        }
    };
    let empty = if is_inline { Array::new().into() } else { ArrayOfTables::new().into() };
    Ok((parent.entry(key).or_insert(empty), index))
}

fn element(array: &mut Item, index: usize) -> Result<&mut dyn TableLike> {
    let found: Option<&mut dyn TableLike> = match array {
        Item::ArrayOfTables(all) => all.get_mut(index).map(|it| it as _),
        Item::Value(Value::Array(all)) => {
            all.get_mut(index).and_then(Value::as_inline_table_mut).map(|it| it as _)
        }
        _ => None,
    };
    found.context("the file lacks that table")
}

fn set(document: &mut DocumentMut, table: Table, keys: &Keys) -> Result<()> {
    // Comments at the end of a file with no tables must stay above the first new one.
    let is_top = !matches!(table, Table::Host { .. } | Table::Namespace { .. });
    let is_last = is_top && tables_after(document, 0).is_empty();
    let ending = document.trailing().as_str().unwrap_or_default().to_owned();
    let (array, index) = array_of(document, table)?;
    let mut took_ending = false;
    match array {
        Item::ArrayOfTables(all) if all.len() == index => {
            let mut new = toml_edit::Table::new();
            took_ending = is_last && !ending.is_empty();
            if took_ending {
                new.decor_mut().set_prefix(format!("{}\n\n", ending.trim_end()));
            }
            all.push(new);
        }
        Item::Value(Value::Array(all)) if all.len() == index => all.push(InlineTable::new()),
        _ => {}
    }
    let entries = element(array, index)?;
    for (key, json) in keys {
        match (json, entries.get_mut(key).and_then(Item::as_value_mut)) {
            (Json::Null, _) => _ = entries.remove(key),
            (_, Some(old)) if is_same(old, json) => {}
            (_, Some(old)) => {
                let decor = old.decor().clone();
                *old = value(key, json)?;
                *old.decor_mut() = decor;
            }
            (_, None) => _ = entries.insert(key, Item::Value(value(key, json)?)),
        }
    }
    if took_ending {
        document.set_trailing("");
    }
    Ok(())
}

fn value(key: &str, json: &Json) -> Result<Value> {
    Ok(match json {
        Json::Bool(it) => (*it).into(),
        Json::String(text) => string(text).parse()?,
        Json::Number(it) if it.is_i64() => it.as_i64().unwrap_or_default().into(),
        Json::Array(items) => items.iter().map(|it| value(key, it)).collect::<Result<_>>()?,
        _ => bail!("{key}: give text, a whole number, true, false, or a list of those"),
    })
}

/// `text` as a TOML string on one line. JSON's escapes are valid TOML, but TOML also escapes DEL.
pub fn string(text: &str) -> String {
    Json::from(text).to_string().replace('\x7f', r"\u007f")
}

fn is_same(value: &Value, json: &Json) -> bool {
    match (value, json) {
        (Value::Boolean(own), Json::Bool(other)) => own.value() == other,
        (Value::String(own), Json::String(other)) => own.value() == other,
        (Value::Integer(own), _) => Some(*own.value()) == json.as_i64(),
        (Value::Array(own), Json::Array(other)) => {
            own.len() == other.len() && own.iter().zip(other).all(|(a, b)| is_same(a, b))
        }
        _ => false,
    }
}

/// A table takes with it the comments inside it, and those that touch its header. Comments that a
/// blank line sets off from it may be about anything, and stay.
fn remove(document: &mut DocumentMut, table: Table) -> Result<()> {
    let (array, index) = array_of(document, table)?;
    element(array, index)?;
    let removed = match array {
        Item::ArrayOfTables(all) => all.remove(index),
        _ => return Ok(array.as_array_mut().into_iter().for_each(|all| _ = all.remove(index))),
    };
    let above = prefix(&removed).replace("\r\n", "\n");
    let kept = above.rfind("\n\n").map_or("", |end| &above[..=end]);
    if !kept.contains('#') {
        return Ok(());
    }
    match tables_after(document, removed.position().unwrap_or_default()).into_iter().min() {
        Some(next) => each_table(document, |table| {
            if table.position() == Some(next) {
                let joined = format!("{kept}\n{}", prefix(table).trim_start_matches(['\r', '\n']));
                table.decor_mut().set_prefix(joined);
            }
        }),
        None => {
            let ending = document.trailing().as_str().unwrap_or_default();
            document.set_trailing(format!("{kept}{ending}"));
        }
    }
    Ok(())
}

fn prefix(table: &toml_edit::Table) -> String {
    table.decor().prefix().and_then(|it| it.as_str()).unwrap_or_default().to_owned()
}

/// The positions of the tables that were read after the one at `position`.
fn tables_after(document: &mut DocumentMut, position: isize) -> Vec<isize> {
    let mut positions = Vec::new();
    each_table(document, |table| positions.extend(table.position().filter(|&it| it > position)));
    positions
}

fn each_table(document: &mut DocumentMut, action: impl FnMut(&mut toml_edit::Table)) {
    struct Each<F>(F);

    impl<F: FnMut(&mut toml_edit::Table)> VisitMut for Each<F> {
        fn visit_table_mut(&mut self, table: &mut toml_edit::Table) {
            self.0(table);
            visit_table_mut(self, table);
        }
    }
    Each(action).visit_document_mut(document);
}
