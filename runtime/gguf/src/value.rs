//! Metadata values and their conversion to Rust types.

/// The ids that a file gives the types of its values.
pub(crate) mod type_id {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}

/// Integers of every width are widened, since writers disagree on the width of most keys.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Unsigned(u64),
    Signed(i64),
    Float(f64),
    Bool(bool),
    Text(String),
    Array(Vec<Value>),
}

/// A type that [`crate::Gguf::get`] can return.
pub trait FromValue<'a>: Sized {
    /// Completes "the key is not …".
    const DESCRIPTION: &'static str;
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl FromValue<'_> for $type {
            const DESCRIPTION: &'static str = "an integer in range";
            fn from_value(value: &Value) -> Option<Self> {
                match *value {
                    Value::Unsigned(n) => n.try_into().ok(),
                    Value::Signed(n) => n.try_into().ok(),
                    _ => None,
                }
            }
        }
    )*};
}
integers!(i32 u32 usize);

impl FromValue<'_> for f32 {
    const DESCRIPTION: &'static str = "a floating-point number";
    fn from_value(value: &Value) -> Option<Self> {
        match *value {
            Value::Float(float) => Some(float as f32),
            _ => None,
        }
    }
}

impl FromValue<'_> for bool {
    const DESCRIPTION: &'static str = "true or false";
    fn from_value(value: &Value) -> Option<Self> {
        match *value {
            Value::Bool(flag) => Some(flag),
            _ => None,
        }
    }
}

impl<'a> FromValue<'a> for &'a str {
    const DESCRIPTION: &'static str = "text";
    fn from_value(value: &'a Value) -> Option<Self> {
        match value {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    const DESCRIPTION: &'static str = "an array of the expected type";
    fn from_value(value: &'a Value) -> Option<Self> {
        match value {
            Value::Array(items) => items.iter().map(T::from_value).collect(),
            _ => None,
        }
    }
}

macro_rules! into_value {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
into_value! {
    u32 => Unsigned,
    i32 => Signed,
    f32 => Float,
    bool => Bool,
    &str => Text,
    String => Text
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Self::Array(items.into_iter().map(Into::into).collect())
    }
}
