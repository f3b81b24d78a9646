//! A `Debug` that hides the fields.

/// Implements `Debug` as the name alone, for types whose insides mean nothing to an application.
#[macro_export]
macro_rules! opaque_debug {
    ($($name:ident $(<$parameter:tt>)?),+) => {$(
        impl$(<$parameter>)? std::fmt::Debug for $name$(<$parameter>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}
pub(crate) use opaque_debug;
