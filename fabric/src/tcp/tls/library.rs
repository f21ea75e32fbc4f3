//! Opening OpenSSL 3 at run time, so that a binary starts on machines that lack it.
//!
//! The signatures and the numbers are those of `openssl/ssl.h` and `openssl/bio.h`.

use std::ffi::{c_char, c_int, c_long, c_ulong, c_void};
use std::sync::OnceLock;
use std::{io, ptr};

use crate::fork::ProcessLocal;

/// A pointer to any of OpenSSL's opaque types.
pub(super) type Object = *mut c_void;

/// Other threads may still be using the library when the process exits.
const OPENSSL_INIT_NO_ATEXIT: u64 = 0x8_0000;

type UseSession =
    unsafe extern "C" fn(Object, Object, *mut *const u8, *mut usize, *mut Object) -> c_int;
type FindSession = unsafe extern "C" fn(Object, *const u8, usize, *mut Object) -> c_int;
type BioRead = unsafe extern "C" fn(Object, *mut u8, usize, *mut usize) -> c_int;
type BioWrite = unsafe extern "C" fn(Object, *const u8, usize, *mut usize) -> c_int;
type BioControl = unsafe extern "C" fn(Object, c_int, c_long, *mut c_void) -> c_long;

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $output:ty)?;)*) => {
        #[expect(non_snake_case)]
        pub(super) struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $output)?,)*
        }

        fn load() -> Result<Library, libloading::Error> {
            // SAFETY: the signatures are those of this soname, its initialisers are harmless, and
            // it is never unloaded. It brings libcrypto, whose symbols are found through it.
            unsafe {
                let file = std::mem::ManuallyDrop::new(libloading::Library::new("libssl.so.3")?);
                let library = Library { $($name: *file.get(stringify!($name))?,)* };
                (library.OPENSSL_init_ssl)(OPENSSL_INIT_NO_ATEXIT, ptr::null());
                Ok(library)
            }
        }
    };
}

functions! {
    fn OPENSSL_init_ssl(u64, *const c_void) -> c_int;
    fn ERR_clear_error();
    fn ERR_get_error() -> c_ulong;
    fn ERR_reason_error_string(c_ulong) -> *const c_char;
    fn BIO_meth_new(c_int, *const c_char) -> Object;
    fn BIO_meth_set_read_ex(Object, BioRead) -> c_int;
    fn BIO_meth_set_write_ex(Object, BioWrite) -> c_int;
    fn BIO_meth_set_ctrl(Object, BioControl) -> c_int;
    fn BIO_new(Object) -> Object;
    fn BIO_set_data(Object, *mut c_void);
    fn BIO_get_data(Object) -> *mut c_void;
    fn BIO_set_init(Object, c_int);
    fn BIO_set_flags(Object, c_int);
    fn BIO_clear_flags(Object, c_int);
    fn TLS_method() -> Object;
    fn SSL_CTX_new(Object) -> Object;
    fn SSL_CTX_ctrl(Object, c_int, c_long, *mut c_void) -> c_long;
    fn SSL_CTX_set_num_tickets(Object, usize) -> c_int;
    fn SSL_CTX_set_psk_use_session_callback(Object, UseSession);
    fn SSL_CTX_set_psk_find_session_callback(Object, FindSession);
    fn SSL_new(Object) -> Object;
    fn SSL_free(Object);
    fn SSL_set_bio(Object, Object, Object);
    fn SSL_get_rbio(Object) -> Object;
    fn SSL_set_ciphersuites(Object, *const c_char) -> c_int;
    fn SSL_set_verify(Object, c_int, *const c_void);
    fn SSL_set_connect_state(Object);
    fn SSL_set_accept_state(Object);
    fn SSL_do_handshake(Object) -> c_int;
    fn SSL_session_reused(Object) -> c_int;
    fn SSL_read_ex(Object, *mut u8, usize, *mut usize) -> c_int;
    fn SSL_write_ex(Object, *const u8, usize, *mut usize) -> c_int;
    fn SSL_get_error(Object, c_int) -> c_int;
    fn SSL_CIPHER_find(Object, *const u8) -> Object;
    fn SSL_SESSION_new() -> Object;
    fn SSL_SESSION_free(Object);
    fn SSL_SESSION_set1_master_key(Object, *const u8, usize) -> c_int;
    fn SSL_SESSION_set_cipher(Object, Object) -> c_int;
    fn SSL_SESSION_set_protocol_version(Object, c_int) -> c_int;
}

pub(super) fn open() -> io::Result<&'static Library> {
    static LIBRARY: ProcessLocal<OnceLock<Library>> = ProcessLocal::new(OnceLock::new);
    if let Some(library) = LIBRARY.get() {
        return Ok(library);
    }
    let library = load().map_err(|_| {
        io::Error::new(
            io::ErrorKind::Unsupported,
            "TLS needs OpenSSL 3 (libssl.so.3), which cannot be loaded. Install it: libssl3 on \
             Debian, or openssl-libs on Red Hat",
        )
    })?;
    Ok(LIBRARY.get_or_init(|| library))
}
