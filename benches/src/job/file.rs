//! The grammar of job files.

use std::io::{self, Read};
use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};

use super::{Section, Setting};

const MOST_BYTES: usize = 1 << 20;
const MOST_SECTIONS: usize = 4096;
const MOST_NESTING: usize = 16;

/// What is left of [`MOST_BYTES`]. All that a few bytes can multiply is paid for each time: an
/// included file, the value of a variable, and the global settings that a job inherits.
struct Allowance(usize);

impl Allowance {
    fn spend(&mut self, bytes: usize) -> Result<()> {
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
    let (mut sections, mut allowance) = (Vec::new(), Allowance(MOST_BYTES));
    let whole = || format!("the job file {} is too large", path.display());
    allowance.spend(bytes.len()).with_context(whole)?;
    take_lines(&mut sections, &mut allowance, bytes, path, 0)?;
    let mut global_bytes = 0;
    for section in &sections {
        if section.is_global() {
            global_bytes += section.settings.iter().map(|it| it.to_string().len()).sum::<usize>();
        } else {
            allowance.spend(global_bytes).with_context(whole)?;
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
        .and_then(|source| source.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the job file {shown}"))?;
    ensure!(
        bytes.len() <= MOST_BYTES,
        "{shown} is too large for a job file, which may have 1 MiB. To measure it, use --filename"
    );
    Ok(bytes)
}

/// Text with `\n` line ends, from UTF-8 or marked UTF-16.
fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n")
}

fn take_lines(
    sections: &mut Vec<Section>,
    allowance: &mut Allowance,
    bytes: &[u8],
    path: &Path,
    depth: usize,
) -> Result<()> {
    for (index, line) in decode(bytes).lines().enumerate() {
        let origin = format!("{}, line {}", path.display(), index + 1);
        let line = line.split([';', '#']).next().unwrap_or_default();
        let line = line.trim_matches(|c: char| c.is_whitespace() || c.is_control());
        if let Some(("include", name)) = line.split_once(char::is_whitespace) {
            ensure!(depth < MOST_NESTING, "{origin}: the files include each other in a circle");
            let name = Path::new(name.trim());
            let included = if name.exists() { name.into() } else { path.with_file_name(name) };
            let bytes = load(&included).with_context(|| origin.clone())?;
            allowance.spend(bytes.len()).context(origin)?;
            take_lines(sections, allowance, &bytes, &included, depth + 1)?;
        } else {
            take_line(sections, allowance, line, &origin, depth > 0).context(origin)?;
        }
    }
    Ok(())
}

fn take_line(
    sections: &mut Vec<Section>,
    allowance: &mut Allowance,
    line: &str,
    origin: &str,
    included: bool,
) -> Result<()> {
    ensure!(!line.contains([char::REPLACEMENT_CHARACTER, '\0']), "save the file as UTF-8");
    if let Some(header) = line.strip_prefix('[') {
        ensure!(!included, "an included file cannot start a section");
        ensure!(
            sections.len() < MOST_SECTIONS,
            "a job file may have {MOST_SECTIONS} sections. Split it into several, or use numjobs"
        );
        let name = header.strip_suffix(']').map(str::trim).filter(|name| !name.is_empty());
        sections.push(Section::new(name.context("a section starts with a line like [job]")?));
        return Ok(());
    }
    let line = substitute(line, origin, allowance)?;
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
fn substitute(mut line: &str, origin: &str, allowance: &mut Allowance) -> Result<String> {
    let mut text = String::new();
    while let Some((before, rest)) = line.split_once("${") {
        let (name, after) = rest.split_once('}').context("close the ${ with a }")?;
        text += before;
        match env::var(name) {
            Ok(value) => {
                allowance.spend(value.len())?;
                text += &value;
            }
            Err(env::VarError::NotPresent) => {
                crate::tell("note", &format!("{origin}: ${{{name}}} is not set, so it is empty"));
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
