//! Recognises file systems and volumes, so that a refusal to overwrite one can name it.
//!
//! Any data may match a two-byte signature by chance, so other fields are checked with those.

use anyhow::Result;

/// How much is read at each end.
pub const WINDOW_BYTES: u64 = 256 << 10;

const RAID: &[u8] = &0xa92b_4efc_u32.to_le_bytes();

/// Possible offsets (which may depend on the block or page size), magic bytes, and a description.
const SIGNATURES: &[(&[usize], &[u8], &str)] = &[
    (&[512, 4096], b"EFI PART", "a GPT partition table"),
    (&[0], b"XFSB", "an XFS file system"),
    (&[0x10040], b"_BHRfS_M", "a Btrfs file system"),
    (&[1024], &0xf2f5_2010_u32.to_le_bytes(), "an F2FS file system"),
    (&[1024], &0xe0f5_e1e2_u32.to_le_bytes(), "an EROFS file system"),
    (&[4120], b"\xc6\x85\x73\xf6", "a bcache device or bcachefs file system"),
    (&[3], b"NTFS    ", "an NTFS file system"),
    (&[3], b"ReFS\0\0\0\0", "a ReFS file system"),
    (&[3], b"EXFAT   ", "an exFAT file system"),
    (&[3], b"-FVE-FS-", "a BitLocker volume"),
    (&[54], b"FAT1", "a FAT file system"),
    (&[82], b"FAT32", "a FAT file system"),
    (&[32], b"NXSB", "an APFS container"),
    (&[1024], b"H+\0\x04", "an HFS+ file system"),
    (&[1024], b"HX\0\x05", "an HFS+ file system"),
    (&[0x8000], b"JFS1", "a JFS file system"),
    (&[0x10034], b"ReIsEr", "a ReiserFS file system"),
    (&[0x10000], b"\x01\x16\x19\x70", "a GFS2 file system"),
    (&[1024, 2048, 4096, 8192], b"OCFSV2", "an OCFS2 file system"),
    (&[0x8001], b"CD001", "an ISO 9660 file system"),
    (&[0x8001], b"BEA01", "a UDF file system"),
    (&[0], b"hsqs", "a SquashFS file system"),
    (&[0], b"LUKS\xba\xbe", "a LUKS volume"),
    (&[0, 512, 1024, 1536], b"LABELONE", "an LVM volume"),
    (&[0, 4096], RAID, "a RAID member"),
    (&[4086, 8182, 16374, 32758, 65526], b"SWAPSPACE2", "swap space"),
    (&[0], b"bluestore block device", "a Ceph OSD"),
    (&[0], b"QFI\xfb", "a qcow2 disk image"),
];

/// Says what a disk of `size` bytes holds. `read` takes an offset and a length.
pub fn recognise(
    size: u64,
    mut read: impl FnMut(u64, usize) -> Result<Vec<u8>>,
) -> Result<Option<&'static str>> {
    let window = size.min(WINDOW_BYTES);
    if let Some(found) = at_start(&read(0, window as usize)?) {
        return Ok(Some(found));
    }
    Ok(at_end(&read(size - window, window as usize)?))
}

fn at_start(head: &[u8]) -> Option<&'static str> {
    let has = |at: usize, magic: &[u8]| head.get(at..at + magic.len()) == Some(magic);
    // The magic number, and the high bytes of the block size's logarithm.
    let is_ext = has(1080, b"\x53\xef") && has(1049, &[0; 3]);
    // The boot signature, and four entries that are bootable or not.
    let is_mbr = has(510, b"\x55\xaa") && (0..4).all(|entry| head[446 + 16 * entry] & 0x7f == 0);
    let is_zfs = (128..256).any(|kib| has(kib << 10, &0x00ba_b10c_u64.to_le_bytes()));
    let listed =
        SIGNATURES.iter().find(|(offsets, magic, _)| offsets.iter().any(|&at| has(at, magic)));
    listed
        .map(|found| found.2)
        .or(is_ext.then_some("an ext2, ext3 or ext4 file system"))
        .or(is_mbr.then_some("an MBR partition table"))
        .or(is_zfs.then_some("a ZFS pool"))
}

/// Old RAID superblocks and the spare copy of a GPT are in one of the last sectors.
fn at_end(tail: &[u8]) -> Option<&'static str> {
    tail.rchunks_exact(512).find_map(|sector| match sector {
        _ if sector.starts_with(b"EFI PART") => Some("a GPT partition table"),
        _ if sector.starts_with(RAID) && sector[5..8] == [0; 3] => Some("a RAID member"),
        _ => None,
    })
}
