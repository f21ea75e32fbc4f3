//! The grammar of job files.

use std::io::{self, Read};
use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};

use super::{Section, Setting};

const MAX_BYTES: usize = 1 << 20;
const MAX_SECTIONS: usize = 4096;
const MAX_NESTING: usize = 16;

/// What is left of [`MAX_BYTES`]. Whatever a few bytes can multiply is charged at each use: an
/// included file, the value of a variable, and the global settings that a job inherits.
struct Budget(usize);

impl Budget {
    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.0 = self.0.checked_sub(bytes).context(
            "a job file may come to 1 MiB, with what it includes, its variables filled in, and its \
             global options counted for each job. Split it into several",
        )?;
        Ok(())
    }
}

/// Reads a job file, or for `-` the standard input.
pub fn read(path: &Path) -> Result<Vec<Section>> {
    parse(&load(path)?, path)
}

pub fn parse(bytes: &[u8], path: &Path) -> Result<Vec<Section>> {
    let (mut sections, mut budget) = (Vec::new(), Budget(MAX_BYTES));
    let whole = || format!("the job file {} is too large", path.display());
    budget.charge(bytes.len()).with_context(whole)?;
    parse_lines(&mut sections, &mut budget, bytes, path, 0)?;
    let mut global_bytes = 0;
    for section in &sections {
        if section.is_global() {
            global_bytes += section.settings.iter().map(|it| it.to_string().len()).sum::<usize>();
        } else {
            budget.charge(global_bytes).with_context(whole)?;
        }
    }
    Ok(sections)
}

fn load(path: &Path) -> Result<Vec<u8>> {
    let (mut bytes, shown) = (Vec::new(), path.display());
    let source: io::Result<Box<dyn Read>> = match path == Path::new("-") {
        true => Ok(Box::new(io::stdin())),
        false => fs::File::open(path).map(|file| Box::new(file) as _),
    };
    source
        .and_then(|source| source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the job file {shown}"))?;
    ensure!(
        bytes.len() <= MAX_BYTES,
        "{shown} is too large for a job file, which may have 1 MiB. To measure it, use --filename"
    );
    Ok(bytes)
}

/// Decodes UTF-8, or UTF-16 with a byte order mark, and normalises line ends to `\n`.
fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n")
}

fn parse_lines(
    sections: &mut Vec<Section>,
    budget: &mut Budget,
    bytes: &[u8],
    path: &Path,
    depth: usize,
) -> Result<()> {
    for (index, line) in decode(bytes).lines().enumerate() {
        let origin = format!("{}, line {}", path.display(), index + 1);
        let line = line.split([';', '#']).next().unwrap_or_default();
        let line = line.trim_matches(|c: char| c.is_whitespace() || c.is_control());
        if let Some(("include", name)) = line.split_once(char::is_whitespace) {
            ensure!(depth < MAX_NESTING, "{origin}: the files include each other in a circle");
            let name = Path::new(name.trim());
            let included = if name.exists() { name.into() } else { path.with_file_name(name) };
            let bytes = load(&included).with_context(|| origin.clone())?;
            budget.charge(bytes.len()).context(origin)?;
            parse_lines(sections, budget, &bytes, &included, depth + 1)?;
        } else {
            parse_line(sections, budget, line, &origin, depth > 0).context(origin)?;
        }
    }
    Ok(())
}

fn parse_line(
    sections: &mut Vec<Section>,
    budget: &mut Budget,
    line: &str,
    origin: &str,
    included: bool,
) -> Result<()> {
    ensure!(!line.contains([char::REPLACEMENT_CHARACTER, '\0']), "save the file as UTF-8");
    if let Some(header) = line.strip_prefix('[') {
        ensure!(!included, "an included file cannot start a section");
        ensure!(
            sections.len() < MAX_SECTIONS,
            "a job file may have {MAX_SECTIONS} sections. Split it into several, or use numjobs"
        );
        let name = header.strip_suffix(']').map(str::trim).filter(|name| !name.is_empty());
        sections.push(Section::new(name.context("a section starts with a line like [job]")?));
        return Ok(());
    }
    let line = substitute(line, origin, budget)?;
    if line.trim().is_empty() {
        return Ok(());
    }
    let Some(section) = sections.last_mut() else {
        bail!("{line:?} is outside any section. Put [global] or [JOB] above it");
    };
    let (name, value) = line.split_once('=').map_or((&*line, None), |(a, b)| (a, Some(b)));
    let (name, value) = (name.trim().into(), value.map(|value| value.trim().into()));
    section.settings.push(Setting { name, value, origin: origin.into() });
    Ok(())
}

static KEYWORDS: LazyLock<[(&str, usize); 3]> = LazyLock::new(|| {
    [
        ("$pagesize", rustix::param::page_size()),
        ("$mb_memory", crate::system::memory_bytes() >> 20),
        ("$ncpus", thread::available_parallelism().map_or(1, usize::from)),
    ]
});

/// Fills in `${VARIABLE}` and fio's three keywords.
fn substitute(mut line: &str, origin: &str, budget: &mut Budget) -> Result<String> {
    let mut text = String::new();
    while let Some((before, rest)) = line.split_once("${") {
        let (name, after) = rest.split_once('}').context("close the ${ with a }")?;
        text += before;
        match env::var(name) {
            Ok(value) => {
                budget.charge(value.len())?;
                text += &value;
            }
            Err(env::VarError::NotPresent) => {
                crate::log("note", &format!("{origin}: ${{{name}}} is not set, so it is empty"));
            }
            Err(_) => bail!("${{{name}}} is not UTF-8"),
        }
        line = after;
    }
    text += line;
    for (keyword, value) in KEYWORDS.iter() {
        if text.contains(keyword) {
            text = text.replace(keyword, &value.to_string());
        }
    }
    Ok(text)
}
