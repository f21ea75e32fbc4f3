//! The three shapes that wire formats are declared in.

/// A structure of exactly the given size, with no padding, whose default is all zeroes.
macro_rules! wire {
    ($(#[$meta:meta])* pub struct $name:ident: $bytes:literal {
        $($(#[$field_meta:meta])* $visibility:vis $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        pub struct $name {
            $($(#[$field_meta])* $visibility $field: $type,)*
        }

        const _: () = assert!(size_of::<$name>() == $bytes);

        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    };
}

/// A one-byte code, of which some values have names.
macro_rules! codes {
    ($(#[$meta:meta])* pub struct $name:ident {
        $($(#[$code_meta:meta])* $code:ident = $value:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(transparent)]
        pub struct $name(pub u8);

        impl $name {
            $($(#[$code_meta])* pub const $code: Self = Self($value);)*
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match *self {
                    $(Self::$code => f.write_str(stringify!($code)),)*
                    Self(other) => write!(f, "{other:#04x}"),
                }
            }
        }
    };
}

/// A little-endian integer that is divided into bit fields, lowest first.
macro_rules! bits {
    ($(#[$meta:meta])* pub struct $name:ident: u8 { $($fields:tt)* }) => {
        bits!(@with (u8) $(#[$meta])* $name { $($fields)* });
    };
    ($(#[$meta:meta])* pub struct $name:ident: $integer:ident as $stored:ident { $($fields:tt)* }) => {
        bits!(@with ($integer, repr = $stored, from = $stored::new, into = $stored::get)
            $(#[$meta])* $name { $($fields)* });

        impl $name {
            /// Divides an integer into its fields.
            pub const fn from_value(value: $integer) -> Self {
                Self::from_bits($stored::new(value))
            }

            /// The fields as one integer.
            pub const fn value(self) -> $integer {
                self.into_bits().get()
            }
        }
    };
    (@with ($($layout:tt)*) $(#[$meta:meta])* $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        #[bitfield_struct::bitfield($($layout)*)]
        #[derive(PartialEq, Eq, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        pub struct $name { $($fields)* }
    };
}

/// Marks 24-byte structures as the last six dwords of a command.
macro_rules! arguments {
    ($($name:ty),*) => {$(
        const _: () = assert!(size_of::<$name>() == 24);
        impl crate::Arguments for $name {}
    )*};
}
