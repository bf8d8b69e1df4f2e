//! Plain values, and the Arrow columns that are made of them.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, ListArray, StringArray, new_null_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use kindred_catalog::Result;

pub type Oid = u32;

/// A value of any type that the system relations use. The column that it goes into gives it its width.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value {
    #[default]
    Null,
    Boolean(bool),
    /// Also an OID, or a timestamp in microseconds since 1970.
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<Value>),
}

macro_rules! conversions {
    ($($kind:ty: $value:ident => $made:expr,)*) => {
        $(impl From<$kind> for Value {
            fn from($value: $kind) -> Self {
                $made
            }
        })*
    };
}

conversions! {
    bool: value => Self::Boolean(value),
    i16: value => Self::Integer(value.into()),
    i32: value => Self::Integer(value.into()),
    i64: value => Self::Integer(value),
    u32: value => Self::Integer(value.into()),
    u64: value => Self::Integer(value as i64),
    usize: value => Self::Integer(value as i64),
    f64: value => Self::Float(value),
    char: value => Self::Text(value.into()),
    &str: value => Self::Text(value.to_owned()),
    &String: value => Self::Text(value.clone()),
    String: value => Self::Text(value),
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Self::list(items)
    }
}

impl Value {
    pub fn list<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }

    /// 0, false or empty.
    pub fn zero(of: &DataType) -> Self {
        match of {
            DataType::Boolean => Self::Boolean(false),
            DataType::Utf8 => Self::Text(String::new()),
            DataType::List(_) => Self::List(Vec::new()),
            _ if of.is_floating() => Self::Float(0.0),
            _ => Self::Integer(0),
        }
    }

    pub fn is_true(&self) -> bool {
        *self == Self::Boolean(true)
    }

    pub fn integer(&self) -> Option<i64> {
        if let Self::Integer(value) = self { Some(*value) } else { None }
    }

    pub fn float(&self) -> Option<f64> {
        if let Self::Float(value) = self { Some(*value) } else { None }
    }

    /// 0 is the OID of nothing.
    pub fn oid(&self) -> Oid {
        self.integer().unwrap_or(0) as Oid
    }

    pub fn text(&self) -> &str {
        if let Self::Text(text) = self { text } else { "" }
    }

    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { &[] }
    }
}

pub fn to_array(values: Vec<Value>, of: &DataType) -> Result<ArrayRef> {
    let all = values.iter();
    Ok(match of {
        _ if all.clone().all(|value| *value == Value::Null) => new_null_array(of, values.len()),
        DataType::Boolean => Arc::new(
            all.map(|value| (*value != Value::Null).then(|| value.is_true())).collect::<BooleanArray>(),
        ),
        DataType::Utf8 => {
            Arc::new(all.map(|value| (*value != Value::Null).then(|| value.text())).collect::<StringArray>())
        }
        DataType::List(field) => {
            let offsets = OffsetBuffer::from_lengths(all.clone().map(|value| value.items().len()));
            let nulls = all.clone().map(|value| *value != Value::Null).collect();
            let items = to_array(all.flat_map(Value::items).cloned().collect(), field.data_type())?;
            Arc::new(ListArray::try_new(field.clone(), offsets, items, Some(nulls))?)
        }
        _ if of.is_floating() => cast(&all.map(Value::float).collect::<Float64Array>(), of)?,
        _ => cast(&all.map(Value::integer).collect::<Int64Array>(), of)?,
    })
}

pub fn of_array(array: &dyn Array) -> Result<Vec<Value>> {
    Ok(match array.data_type() {
        DataType::Boolean => array.as_boolean().iter().map(Value::from).collect(),
        DataType::Utf8 => array.as_string::<i32>().iter().map(Value::from).collect(),
        DataType::Float64 => array.as_primitive::<Float64Type>().iter().map(Value::from).collect(),
        DataType::List(_) => {
            let list = |items: Option<ArrayRef>| Ok(items.map(|items| of_array(&items)).transpose()?.into());
            array.as_list::<i32>().iter().map(list).collect::<Result<_>>()?
        }
        _ => cast(array, &DataType::Int64)?.as_primitive::<Int64Type>().iter().map(Value::from).collect(),
    })
}
