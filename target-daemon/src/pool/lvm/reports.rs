//! Reading what `dmsetup status` and `thin_delta` print.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use quick_xml::Reader;
use quick_xml::events::Event;

use crate::pool::{Changes, Space, push_range};

const SECTOR_BYTES: u64 = 512;

/// The space of the thin pool whose device is named `pool`, and the bytes that each thin device has
/// mapped.
pub fn status(text: &str, pool: &str) -> Result<(Space, HashMap<String, u64>)> {
    let (mut space, mut mapped) = (None, HashMap::new());
    for (name, line) in text.lines().filter_map(|line| line.split_once(": ")) {
        // LVM gives the device a suffix once the pool has had a volume.
        let is_own = name.strip_suffix("-tpool").unwrap_or(name) == pool;
        match Vec::from_iter(line.split(' '))[..] {
            [_, _, "thin", sectors, ..] => {
                mapped
                    .extend(sectors.parse::<u64>().map(|it| (name.to_owned(), it * SECTOR_BYTES)));
            }
            [_, sectors, "thin-pool", ref fields @ ..] if is_own => {
                space = Some(
                    pool_space(sectors, fields)
                        .context("the kernel says that it has failed. See `dmesg`")?,
                );
            }
            _ => {}
        }
    }
    Ok((space.context("it is not active")?, mapped))
}

fn pool_space(sectors: &str, fields: &[&str]) -> Option<Space> {
    let [_, metadata, data, _, mode, ..] = fields else { return None };
    let fraction = |text: &str| {
        let (used, total) = text.split_once('/')?;
        Some((used.parse::<u64>().ok()?, total.parse::<u64>().ok().filter(|&it| it > 0)?))
    };
    let ((used, total), metadata) = (fraction(data)?, fraction(metadata)?);
    let chunk_bytes = sectors.parse::<u64>().ok()? / total * SECTOR_BYTES;
    let is_read_only = *mode == "ro" || fields.contains(&"needs_check");
    let fault =
        "its metadata is full or damaged, so it takes no new blocks. See `dmesg` and lvmthin(7)";
    Some(Space {
        size_bytes: total * chunk_bytes,
        used_bytes: used * chunk_bytes,
        metadata_used_ratio: metadata.0 as f64 / metadata.1 as f64,
        fault: is_read_only.then(|| fault.to_owned()),
    })
}

/// The changes from the left device to the right. A device that is compared with itself has all of
/// its chunks the same, and `has_base` is then false.
pub fn delta(xml: &str, chunk_bytes: u64, has_base: bool) -> Result<Changes> {
    let (mut reader, mut changes, mut is_whole) =
        (Reader::from_str(xml), Changes::default(), false);
    loop {
        let element = match reader.read_event()? {
            Event::Empty(element) => element,
            Event::End(element) => {
                is_whole = element.name().as_ref() == "superblock";
                continue;
            }
            Event::Eof => break,
            _ => continue,
        };
        let ranges = match element.name().as_ref() {
            "diff" => continue,
            "same" if has_base => continue,
            "same" | "different" | "right_only" => &mut changes.data,
            "left_only" => &mut changes.holes,
            other => bail!("it has an unknown element, {other}"),
        };
        let bytes = |name: &str| {
            let chunks = element.try_get_attribute(name)?.context("a range is incomplete")?;
            chunks.value.parse::<u64>()?.checked_mul(chunk_bytes).context("a range is too long")
        };
        let start = bytes("begin")?;
        push_range(ranges, start..start.saturating_add(bytes("length")?));
    }
    ensure!(is_whole, "it is cut short");
    Ok(changes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_gives_exact_bytes_and_tells_a_pool_that_has_failed() {
        let text = "vg-other-tpool: 0 256 thin-pool 1 1/2 1/2 - rw\n\
                    vg-thin: 0 1024 linear \n\
                    vg-thin-tpool: 0 1024 thin-pool 7 3/4 2/8 - rw discard_passdown error_if_no_space - 1\n\
                    vg-a: 0 4096 thin 256 4095\n";
        let (space, mapped) = status(text, "vg-thin").unwrap();
        assert_eq!(
            (space.size_bytes, space.used_bytes, space.metadata_used_ratio),
            (512 << 10, 128 << 10, 0.75)
        );
        assert_eq!((space.fault, mapped["vg-a"]), (None, 128 << 10));
        assert!(status(&text.replace("- rw d", "- ro d"), "vg-thin").unwrap().0.fault.is_some());
        assert!(status("vg-thin-tpool: 0 1024 thin-pool Fail", "vg-thin").is_err());
    }

    #[test]
    fn no_part_of_a_delta_passes_for_the_whole() {
        let xml = r#"<superblock uuid=""><diff left="1" right="2"><same begin="0" length="1"/>
            <different begin="1" length="2"/><right_only begin="3" length="1"/>
            <left_only begin="6" length="1"/><different begin="8" length="1"/>
            <left_only begin="9" length="1"/></diff></superblock>"#;
        let wanted = Changes { data: vec![10..40, 80..90], holes: vec![60..70, 90..100] };
        assert_eq!(delta(xml, 10, true).unwrap(), wanted);
        assert!((0..xml.len()).all(|end| delta(&xml[..end], 10, true).is_err()));
        assert!(delta(&xml.replace("same", "moved"), 10, true).is_err());
    }
}
