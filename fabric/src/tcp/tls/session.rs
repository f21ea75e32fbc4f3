//! One connection's state in OpenSSL. It takes ciphertext from one buffer and adds to another, and
//! touches no socket.

use std::ffi::{CStr, c_int, c_long, c_ulong, c_void};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::{io, slice};

use farblock_nvme::auth::Hash;
use farblock_nvme::tls::Psk;

use super::library::{self, Library, Object};
use super::{Alert, TlsError};
use crate::fork::ProcessLocal;

const TLS1_3_VERSION: c_int = 0x0304;
const SSL_CTRL_SET_SESS_CACHE_MODE: c_int = 44;
const SSL_CTRL_SET_MIN_PROTO_VERSION: c_int = 123;
const SSL_VERIFY_PEER: c_int = 1;
const SSL_ERROR_ZERO_RETURN: c_int = 6;
const BIO_TYPE_SOURCE_SINK: c_int = 0x400;
const BIO_CTRL_FLUSH: c_int = 11;
/// BIO_FLAGS_READ and BIO_FLAGS_SHOULD_RETRY.
const BIO_RETRY_READ: c_int = 0x09;
const ERR_REASON_MASK: c_ulong = 0x7f_ffff;
/// The reason for a peer's alert is this plus its number.
const SSL_AD_REASON_OFFSET: c_ulong = 1000;

/// The most identities of one ClientHello that are considered.
const MAX_IDENTITIES: usize = 8;

/// What all sessions of a process share.
struct Context {
    library: &'static Library,
    ssl_ctx: Object,
    bio_method: Object,
}

// SAFETY: neither object changes once it is set up, and OpenSSL lets threads share them.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// `None` if there was no memory for it.
static CONTEXT: ProcessLocal<OnceLock<Option<Context>>> = ProcessLocal::new(OnceLock::new);

impl Context {
    fn open() -> io::Result<&'static Self> {
        let library = library::open()?;
        let context = CONTEXT.get_or_init(|| Self::new(library).ok());
        context.as_ref().ok_or(io::ErrorKind::OutOfMemory.into())
    }

    fn new(library: &'static Library) -> io::Result<Self> {
        // SAFETY: each object is checked before its use, and the callbacks keep to their contracts.
        unsafe {
            let ssl_ctx = created((library.SSL_CTX_new)((library.TLS_method)()))?;
            let set = |name, value| (library.SSL_CTX_ctrl)(ssl_ctx, name, value, ptr::null_mut());
            set(SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION.into());
            // Every connection proves its key afresh, so nothing is kept for resuming one.
            set(SSL_CTRL_SET_SESS_CACHE_MODE, 0);
            (library.SSL_CTX_set_num_tickets)(ssl_ctx, 0);
            (library.SSL_CTX_set_psk_use_session_callback)(ssl_ctx, offer_key);
            (library.SSL_CTX_set_psk_find_session_callback)(ssl_ctx, find_key);
            let bio_method =
                created((library.BIO_meth_new)(BIO_TYPE_SOURCE_SINK, c"farblock".as_ptr()))?;
            (library.BIO_meth_set_read_ex)(bio_method, take_ciphertext);
            (library.BIO_meth_set_write_ex)(bio_method, add_ciphertext);
            (library.BIO_meth_set_ctrl)(bio_method, control);
            Ok(Self { library, ssl_ctx, bio_method })
        }
    }
}

fn created(object: Object) -> io::Result<Object> {
    NonNull::new(object).map(NonNull::as_ptr).ok_or(io::ErrorKind::OutOfMemory.into())
}

/// What a session's owner and OpenSSL's callbacks pass to each other.
#[derive(Default)]
pub(super) struct Buffers {
    /// Has the ciphertext that has come, at `unread`.
    pub inbox: Vec<u8>,
    pub unread: Range<usize>,
    /// The ciphertext to send.
    pub outbox: Vec<u8>,
    /// The identities that a client has offered.
    pub offered: Vec<Vec<u8>>,
    /// The one key that the session offers or accepts, and its identity as text.
    key: Option<(Psk, String)>,
    /// OpenSSL has asked for more than the inbox had.
    is_starved: bool,
}

pub(super) struct Session {
    library: &'static Library,
    ssl: Object,
    /// From a `Box`. The session's BIO has this pointer too.
    buffers: NonNull<Buffers>,
}

// SAFETY: it owns both objects, and OpenSSL lets any one thread at a time use a connection.
unsafe impl Send for Session {}

impl Session {
    pub fn client(psk: &Psk) -> io::Result<Self> {
        let session = Self::new(Some(psk))?;
        // SAFETY: the connection is live. No authority is loaded, so a certificate never passes.
        unsafe {
            (session.library.SSL_set_verify)(session.ssl, SSL_VERIFY_PEER, ptr::null());
            (session.library.SSL_set_connect_state)(session.ssl);
        }
        Ok(session)
    }

    /// Without a key its handshake fails, but shows what the client offers.
    pub fn server(psk: Option<&Psk>) -> io::Result<Self> {
        let session = Self::new(psk)?;
        // SAFETY: the connection is live.
        unsafe { (session.library.SSL_set_accept_state)(session.ssl) };
        Ok(session)
    }

    fn new(psk: Option<&Psk>) -> io::Result<Self> {
        let &Context { library, ssl_ctx, bio_method } = Context::open()?;
        let key = psk.map(|psk| (psk.clone(), psk.identity.to_string()));
        // SAFETY: each object is checked before its use. The connection takes the BIO over, and is
        // freed before the buffers.
        unsafe {
            let ssl = created((library.SSL_new)(ssl_ctx))?;
            let buffers = NonNull::from(Box::leak(Box::new(Buffers { key, ..Buffers::default() })));
            let session = Self { library, ssl, buffers };
            let bio = created((library.BIO_new)(bio_method))?;
            (library.BIO_set_data)(bio, buffers.as_ptr().cast());
            (library.BIO_set_init)(bio, 1);
            (library.SSL_set_bio)(ssl, bio, bio);
            // OpenSSL chooses the cipher suite first, and then ignores a key with another hash.
            if let Some(psk) = psk {
                (library.SSL_set_ciphersuites)(ssl, cipher_suite(psk).0.as_ptr());
            }
            Ok(session)
        }
    }

    pub fn buffers(&mut self) -> &mut Buffers {
        // SAFETY: the callbacks use them only during a call that borrows the session too.
        unsafe { self.buffers.as_mut() }
    }

    /// Takes the handshake as far as the inbox allows. True once both ends have proved the key.
    pub fn handshake(&mut self) -> Result<bool, TlsError> {
        self.buffers().is_starved = false;
        // SAFETY: the connection is live.
        let (result, has_used_key) = unsafe {
            (self.library.ERR_clear_error)();
            let result = (self.library.SSL_do_handshake)(self.ssl);
            (result, (self.library.SSL_session_reused)(self.ssl) == 1)
        };
        match result {
            1 if has_used_key => Ok(true),
            1 => Err(TlsError::Broken("the peer has not used the key".into())),
            _ if self.buffers().is_starved => Ok(false),
            _ => Err(self.error()),
        }
    }

    /// Decrypts some bytes. `None` if the inbox has too few, and 0 if the peer has ended the stream.
    pub fn read(&mut self, into: &mut [u8]) -> Result<Option<usize>, TlsError> {
        let (library, mut count) = (self.library, 0);
        self.buffers().is_starved = false;
        // SAFETY: the connection is live, and `into` has that length.
        match unsafe { (library.SSL_read_ex)(self.ssl, into.as_mut_ptr(), into.len(), &mut count) }
        {
            1 => Ok(Some(count)),
            _ if self.buffers().is_starved => Ok(None),
            // SAFETY: the connection is live.
            _ if unsafe { (library.SSL_get_error)(self.ssl, 0) } == SSL_ERROR_ZERO_RETURN => {
                Ok(Some(0))
            }
            _ => Err(self.error()),
        }
    }

    /// Encrypts all of `from` into the outbox.
    pub fn write(&mut self, from: &[u8]) -> Result<(), TlsError> {
        // SAFETY: the connection is live, and `from` has that length.
        match unsafe { (self.library.SSL_write_ex)(self.ssl, from.as_ptr(), from.len(), &mut 0) } {
            1 => Ok(()),
            _ => Err(self.error()),
        }
    }

    /// Takes the first of this thread's errors, and forgets the rest.
    #[cold]
    fn error(&self) -> TlsError {
        // SAFETY: a reason's text is static, or null.
        let (code, reason) = unsafe {
            let code = (self.library.ERR_get_error)();
            (self.library.ERR_clear_error)();
            let reason = (self.library.ERR_reason_error_string)(code);
            (code, (!reason.is_null()).then(|| CStr::from_ptr(reason).to_string_lossy()))
        };
        match (code & ERR_REASON_MASK).checked_sub(SSL_AD_REASON_OFFSET).map(u8::try_from) {
            Some(Ok(alert)) => TlsError::Refused(Alert(alert)),
            _ => TlsError::Broken(reason.unwrap_or("OpenSSL gives no reason".into()).into()),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: this is the last use of both.
        unsafe {
            (self.library.SSL_free)(self.ssl);
            drop(Box::from_raw(self.buffers.as_ptr()));
        }
    }
}

/// The name and the number of the suite that NVMe gives a key's hash.
fn cipher_suite(psk: &Psk) -> (&'static CStr, [u8; 2]) {
    match psk.identity.hash {
        Hash::Sha256 => (c"TLS_AES_128_GCM_SHA256", [0x13, 1]),
        _ => (c"TLS_AES_256_GCM_SHA384", [0x13, 2]),
    }
}

fn library() -> &'static Library {
    CONTEXT.get().and_then(Option::as_ref).expect("only a session has callbacks").library
}

/// # Safety
///
/// `bio` is that of a [`Session`], one of whose methods is calling OpenSSL.
unsafe fn buffers_of<'a>(bio: Object) -> &'a mut Buffers {
    // SAFETY: that method holds no other reference to them.
    unsafe { &mut *(library().BIO_get_data)(bio).cast() }
}

/// A key as OpenSSL wants it, which then owns it. Null if there is no memory.
///
/// # Safety
///
/// `ssl` is live.
unsafe fn ssl_session(ssl: Object, psk: &Psk) -> Object {
    let (library, secret) = (library(), psk.secret());
    // SAFETY: each object is checked before its use, and OpenSSL copies the secret.
    unsafe {
        let cipher = (library.SSL_CIPHER_find)(ssl, cipher_suite(psk).1.as_ptr());
        let session = (library.SSL_SESSION_new)();
        if !session.is_null()
            && !cipher.is_null()
            && (library.SSL_SESSION_set1_master_key)(session, secret.as_ptr(), secret.len()) == 1
            && (library.SSL_SESSION_set_cipher)(session, cipher) == 1
            && (library.SSL_SESSION_set_protocol_version)(session, TLS1_3_VERSION) == 1
        {
            return session;
        }
        (library.SSL_SESSION_free)(session);
        ptr::null_mut()
    }
}

unsafe extern "C" fn offer_key(
    ssl: Object,
    _digest: Object,
    identity: *mut *const u8,
    length: *mut usize,
    session: *mut Object,
) -> c_int {
    // SAFETY: OpenSSL passes places to fill, and copies the identity before the session can go.
    unsafe {
        let Some((psk, text)) = &buffers_of((library().SSL_get_rbio)(ssl)).key else { return 0 };
        (*identity, *length, *session) = (text.as_ptr(), text.len(), ssl_session(ssl, psk));
        (!(*session).is_null()).into()
    }
}

unsafe extern "C" fn find_key(
    ssl: Object,
    identity: *const u8,
    length: usize,
    session: *mut Object,
) -> c_int {
    // SAFETY: OpenSSL passes so many bytes of the ClientHello, and a place to fill.
    unsafe {
        let Buffers { key, offered, .. } = buffers_of((library().SSL_get_rbio)(ssl));
        let identity = slice::from_raw_parts(identity, length);
        if key.is_none() && offered.len() < MAX_IDENTITIES {
            offered.push(identity.into());
        }
        let found = key.as_ref().filter(|(_, text)| text.as_bytes() == identity);
        *session = found.map_or(ptr::null_mut(), |(psk, _)| ssl_session(ssl, psk));
    }
    1
}

unsafe extern "C" fn take_ciphertext(
    bio: Object,
    into: *mut u8,
    room: usize,
    count: *mut usize,
) -> c_int {
    // SAFETY: OpenSSL passes so much room of its own, and a place to fill.
    unsafe {
        let Buffers { inbox, unread, is_starved, .. } = buffers_of(bio);
        let taken = &inbox[unread.start..][..unread.len().min(room)];
        ptr::copy_nonoverlapping(taken.as_ptr(), into, taken.len());
        (*count, *is_starved) = (taken.len(), taken.is_empty());
        unread.start += taken.len();
        let change = if *is_starved { library().BIO_set_flags } else { library().BIO_clear_flags };
        change(bio, BIO_RETRY_READ);
        (!*is_starved).into()
    }
}

unsafe extern "C" fn add_ciphertext(
    bio: Object,
    from: *const u8,
    length: usize,
    count: *mut usize,
) -> c_int {
    // SAFETY: OpenSSL passes so many bytes of its own, and a place to fill.
    unsafe {
        buffers_of(bio).outbox.extend_from_slice(slice::from_raw_parts(from, length));
        *count = length;
    }
    1
}

extern "C" fn control(_bio: Object, command: c_int, _: c_long, _: *mut c_void) -> c_long {
    (command == BIO_CTRL_FLUSH).into()
}
