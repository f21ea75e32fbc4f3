//! A RADOS client: one connection to one pool. Ceph blocklists a client as a whole.

use std::ffi::CStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};
use std::{io, ptr};

use rustix::io::Errno;

use super::library::{Handle, Library, c_text, check, copy_of, library, text_in};

/// When a blocklist entry ends: in 2100, since Ceph's clock ends in 2106.
const BLOCKLIST_END: Duration = Duration::from_secs(4_102_444_800);

/// What overrides Ceph's configuration. An image or its pool can override these in turn.
pub const REQUIRED_SETTINGS: [(&str, &str); 7] = [
    // A write that has completed must be in Ceph, and a read must come from there.
    ("rbd_cache", "false"),
    ("rbd_persistent_cache_mode", "disabled"),
    // A worker must not block, and uses a buffer again as soon as its write has completed.
    ("rbd_non_blocking_aio", "true"),
    ("rbd_disable_zero_copy_writes", "true"),
    // A replica may not have the newest write.
    ("rbd_read_from_replica_policy", "default"),
    // Breaking a lock would shorten its owner's blocklist entry to an hour.
    ("rbd_blocklist_on_break_lock", "false"),
    // A snapshot can then be deleted while it has clones.
    ("rbd_default_clone_format", "2"),
];

/// How to reach a pool.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Login {
    pub pool: String,
    /// By default, where Ceph's own programs look.
    pub conf: Option<PathBuf>,
    /// Without `client.`. By default `admin`.
    pub user: Option<String>,
}

#[derive(derive_more::Debug)]
#[debug("{address}")]
pub struct Client {
    pub(super) library: &'static Library,
    cluster: Handle,
    pub(super) pool: Handle,
    address: String,
}

// SAFETY: librados locks its own state, and no method changes the handles.
unsafe impl Send for Client {}
// SAFETY: as above.
unsafe impl Sync for Client {}

impl Client {
    /// With a `timeout`, an operation on an object fails after that long, and may still be carried
    /// out. Without one it waits for Ceph.
    pub fn connect(login: &Login, timeout: Option<Duration>) -> io::Result<Arc<Self>> {
        let (library, null) = (library()?, ptr::null_mut());
        let user = c_text(login.user.as_deref().unwrap_or("admin"))?;
        let conf = login.conf.as_ref().map(|it| c_text(it.as_os_str().as_bytes())).transpose()?;
        let mut cluster = null;
        // SAFETY: both pointers are valid for the call.
        check(unsafe { (library.rados_create)(&mut cluster, user.as_ptr()) })?;
        let mut client = Self { library, cluster, pool: null, address: String::new() };

        let conf = conf.as_deref().map_or(ptr::null(), CStr::as_ptr);
        // SAFETY: the handle is open, and a null path means the default.
        check(unsafe { (library.rados_conf_read_file)(cluster, conf) }).map_err(|error| {
            let path = login.conf.as_deref().unwrap_or("/etc/ceph/ceph.conf".as_ref()).display();
            explain(&format!("cannot read Ceph's configuration {path}"), error, "Check ceph_conf")
        })?;
        let seconds = timeout.unwrap_or_default().as_secs().to_string();
        let timeouts = [
            ("rados_osd_op_timeout", &*seconds),
            ("rados_mon_op_timeout", "20"),
            ("client_mount_timeout", "10"),
        ];
        for (name, value) in REQUIRED_SETTINGS.into_iter().chain(timeouts) {
            let (c_name, value) = (c_text(name)?, c_text(value)?);
            // SAFETY: the handle is open, and librados copies both texts.
            check(unsafe { (library.rados_conf_set)(cluster, c_name.as_ptr(), value.as_ptr()) })
                .map_err(|error| explain(name, error, "Use Ceph 16 or later"))?;
        }

        // SAFETY: the handle is open.
        check(unsafe { (library.rados_connect)(cluster) }).map_err(|error| {
            let advice = match Errno::from_io_error(&error) {
                Some(Errno::TIMEDOUT) => "Check that the monitors in its configuration answer",
                Some(Errno::NOENT) => {
                    "Check that its configuration has `mon host`, and that the keyring is there"
                }
                _ => "Check ceph_user, and that its keyring is where Ceph's configuration says",
            };
            explain(
                &format!("cannot connect to Ceph as client.{}", user.to_string_lossy()),
                error,
                advice,
            )
        })?;
        let (pool, mut address) = (c_text(&login.pool)?, ptr::null_mut());
        // SAFETY: the handle is connected, and `drop` destroys the pool's.
        check(unsafe { (library.rados_ioctx_create)(cluster, pool.as_ptr(), &mut client.pool) })
            .map_err(|error| explain("cannot find it", error, "See `ceph osd pool ls`"))?;
        // SAFETY: both handles are open. The address comes from `strdup`, and is freed once.
        unsafe {
            // In a full pool a write then fails instead of waiting, and a deletion goes through.
            (library.rados_set_pool_full_try)(client.pool);
            check((library.rados_getaddrs)(cluster, &mut address))?;
            client.address = plain_address(&CStr::from_ptr(address).to_string_lossy()).to_owned();
            libc::free(address.cast());
        }
        Ok(Arc::new(client))
    }

    /// What Ceph knows this client by, such as `192.0.2.1:0/3141592653`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Tells this pool from every other, in any cluster.
    pub fn pool_identity(&self) -> io::Result<String> {
        let mut fsid = [0; 64];
        // SAFETY: both handles are open, and the length is the buffer's.
        unsafe {
            check((self.library.rados_cluster_fsid)(self.cluster, fsid.as_mut_ptr(), fsid.len()))?;
            Ok(format!("{}/{}", text_in(&fsid), (self.library.rados_ioctx_get_id)(self.pool)))
        }
    }

    /// Has Ceph refuse another client for good.
    pub fn blocklist(&self, address: &str) -> io::Result<()> {
        let seconds = BLOCKLIST_END.saturating_sub(UNIX_EPOCH.elapsed().unwrap_or_default());
        let (address, seconds) = (c_text(address)?, seconds.as_secs() as u32);
        // SAFETY: the handle is connected, and the text is only read.
        check(unsafe {
            (self.library.rados_blocklist_add)(self.cluster, address.as_ptr(), seconds)
        })
        .map(drop)
        .map_err(|error| {
            explain("cannot blocklist a client", error, "Give ceph_user mon 'profile rbd'")
        })
    }

    /// Waits for the newest OSD map. Each OSD then knows the whole blocklist before it serves this
    /// client.
    pub fn catch_up(&self) -> io::Result<()> {
        // SAFETY: the handle is connected.
        check(unsafe { (self.library.rados_wait_for_latest_osdmap)(self.cluster) }).map(drop)
    }

    pub fn is_blocklisted(&self, address: &str) -> io::Result<bool> {
        let list = self.ask_monitors(r#"{"prefix": "osd blocklist ls"}"#)?;
        let mut words = str::from_utf8(&list).unwrap_or_default().split_whitespace();
        Ok(words.any(|it| plain_address(it) == address))
    }

    /// The output of a command that is given as JSON.
    pub fn ask_monitors(&self, command: &str) -> io::Result<Vec<u8>> {
        let (command, mut output, mut length) = (c_text(command)?, ptr::null_mut(), 0);
        // SAFETY: the handle is connected, and no status text is asked for. The output is null or
        // has that length, and is freed once.
        unsafe {
            let result = (self.library.rados_mon_command)(
                self.cluster,
                &command.as_ptr(),
                1,
                b"".as_ptr(),
                0,
                &mut output,
                &mut length,
                ptr::null_mut(),
                ptr::null_mut(),
            );
            let bytes = copy_of(output, length);
            (self.library.rados_buffer_free)(output);
            check(result).map(|_| bytes)
        }
    }

    /// Whether an error says that Ceph has blocklisted the client that got it.
    pub fn is_fenced_by(error: &io::Error) -> bool {
        Errno::from_io_error(error) == Some(Errno::SHUTDOWN)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: each image keeps its client, so nothing uses the handles any more.
        unsafe {
            if !self.pool.is_null() {
                (self.library.rados_ioctx_destroy)(self.pool);
            }
            (self.library.rados_shutdown)(self.cluster);
        }
    }
}

fn explain(what: &str, error: io::Error, advice: &str) -> io::Error {
    io::Error::new(error.kind(), format!("{what}: {error}. {advice}"))
}

/// An address without the protocol that Ceph puts before it in some places.
pub(super) fn plain_address(address: &str) -> &str {
    ["v1:", "v2:", "any:"].iter().find_map(|it| address.strip_prefix(it)).unwrap_or(address)
}
