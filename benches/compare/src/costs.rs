//! The instructions and allocations of one I/O at each end, counted by callgrind on the stand-in.
//!
//! Callgrind writes a dump at regular intervals. An end that polls while it waits has more
//! instructions in some dumps than its I/O needs, so the figures are those of the lower quartile.
//! The target is counted on a file, so that it uses its ring, and the initiator on memory.

use std::fs;

use anyhow::{Context, Result};

use crate::targets::{self, Server};
use crate::work::{Backend, Work};
use crate::{Contender, End, Setup};

/// The stand-in's library, and its function that runs once for each capsule that arrives.
const CARD: &str = "libfarblock_card";
const RECEIVE: &str = "Responder::receive";

/// A dump with fewer I/Os than this is of a start or an end.
const MIN_IOS: u64 = 200;

#[derive(Debug, Default, PartialEq)]
struct Dump {
    /// All instructions but those of the stand-in, and of what it calls.
    instructions: u64,
    allocations: u64,
    ios: u64,
}

impl Dump {
    fn parse(text: &str) -> Self {
        let (mut dump, mut in_card, mut lines) = (Self::default(), 0, text.lines());
        let (mut caller_object, mut callee_object, mut callee) = ("", None, "");
        let number =
            |line: &str, at| line.split(' ').nth(at).and_then(|it| it.parse().ok()).unwrap_or(0);
        while let Some(line) = lines.next() {
            match line.split_once('=') {
                Some(("ob", object)) => caller_object = object,
                Some(("cob", object)) => callee_object = Some(object),
                Some(("cfn", function)) => callee = function,
                Some(("calls", calls)) => {
                    let (calls, cost) =
                        (number(calls, 0), number(lines.next().unwrap_or_default(), 1));
                    let calls_card = callee_object.take().unwrap_or(caller_object).contains(CARD);
                    if caller_object.contains(CARD) {
                        in_card += if calls_card { 0 } else { cost };
                        dump.ios += if callee.ends_with(RECEIVE) { calls } else { 0 };
                    } else if ["malloc", "calloc", "realloc", "posix_memalign"].contains(&callee) {
                        dump.allocations += calls;
                    }
                }
                None if line.starts_with(|first: char| first.is_ascii_digit()) => {
                    dump.instructions += number(line, 1);
                    in_card += if caller_object.contains(CARD) { number(line, 1) } else { 0 };
                }
                _ => {}
            }
        }
        Self { instructions: dump.instructions.saturating_sub(in_card), ..dump }
    }
}

/// Runs `work`, and gives the instructions and the allocations for each I/O at one end.
fn count(setup: &mut Setup, end: End, work: &Work) -> Result<String> {
    let folder = setup.scratch.path().join("dumps");
    fs::create_dir(&folder)?;
    let options = [
        "--tool=callgrind",
        "--dump-every-bb=2000000",
        "--compress-strings=no",
        "--compress-pos=no",
    ];
    let output = format!("--callgrind-out-file={}/callgrind", folder.display());
    setup.valgrind = Some((end, options.map(String::from).into_iter().chain([output]).collect()));
    Contender::Bench(Server::Farblock).run(setup, work, &mut Vec::new())?;
    let mut dumps = Vec::new();
    for file in fs::read_dir(&folder)? {
        dumps.extend(
            Some(Dump::parse(&fs::read_to_string(file?.path())?)).filter(|it| it.ios >= MIN_IOS),
        );
    }
    fs::remove_dir_all(folder)?;
    dumps.sort_by_key(|it| it.instructions / it.ios);
    let dump = dumps.get(dumps.len() / 4).context("callgrind has counted no I/O")?;
    Ok(format!(
        "{} | {:.2}",
        dump.instructions / dump.ios,
        dump.allocations as f64 / dump.ios as f64
    ))
}

pub fn measure(mut setup: Setup) -> Result<()> {
    targets::write_file(&setup)?;
    println!(
        "| Work | Target's instructions | Its allocations | Initiator's instructions | Its allocations |"
    );
    println!("|---|--:|--:|--:|--:|");
    for pattern in ["randread", "randwrite"] {
        let on_memory = Work::new(pattern, 4, 128);
        let on_file = Work { backend: Backend::File, ..on_memory };
        let target = count(&mut setup, End::Target, &on_file)?;
        let initiator = count(&mut setup, End::Initiator, &on_memory)?;
        println!("| 4K {pattern} | {target} | {initiator} |");
    }
    Ok(())
}

#[test]
fn what_the_stand_in_runs_and_calls_is_left_out() {
    let dump = "events: Ir\n\
        ob=/bin/farblockd\nfn=poll\n1 100\n\
        cob=/lib/libfarblock_card.so\ncfn=poll_cq\ncalls=2 1\n2 57\n\
        cob=/lib/libc.so\ncfn=malloc\ncalls=3 1\n3 30\n\
        ob=/lib/libfarblock_card.so\nfn=poll_cq\n1 10\ncfn=card::Responder::receive\ncalls=5 1\n2 47\n\
        fn=card::Responder::receive\n1 40\ncob=/lib/libc.so\ncfn=memcpy\ncalls=5 1\n2 7\n\
        ob=/lib/libc.so\nfn=memcpy\n1 7\nfn=malloc\n1 30\n";
    assert_eq!(Dump::parse(dump), Dump { instructions: 130, allocations: 3, ios: 5 });
}
