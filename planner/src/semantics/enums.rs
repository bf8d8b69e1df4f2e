//! Between an enum's labels and their positions. Each function takes a value, then the labels and the
//! type's name as constants, so that it runs on any member without the catalog.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int32Array, StringArray};
use arrow::datatypes::{DataType, Int32Type};
use kindred_catalog::{Result, bad_label};

use super::arrays::map_items;
use super::function::Operands;

/// Follows each label. No text holds it.
pub(crate) const SEPARATOR: &str = "\0";

fn constant<'a>(operands: &'a Operands, position: usize) -> &'a str {
    operands.constant(position).and_then(|value| value.try_as_str().flatten()).unwrap_or_default()
}

/// `item`, or an array of it where `like` is an array.
pub(super) fn holding(like: &DataType, item: DataType) -> DataType {
    if like.is_nested() { DataType::new_list(item, true) } else { item }
}

/// NULL for a text that is no label.
fn positions_of(operands: &Operands, texts: &ArrayRef) -> Int32Array {
    let positions: HashMap<&str, i32> = constant(operands, 1).split_terminator(SEPARATOR).zip(0..).collect();
    texts.as_string::<i32>().iter().map(|text| positions.get(text?).copied()).collect()
}

pub(super) fn position(operands: Operands) -> Result<ArrayRef> {
    map_items(&operands.array(0)?, |texts| Ok(Arc::new(positions_of(&operands, texts))))
}

pub(super) fn value(operands: Operands) -> Result<ArrayRef> {
    map_items(&operands.array(0)?, |texts| {
        let positions = positions_of(&operands, texts);
        let mut pairs = texts.as_string::<i32>().iter().zip(&positions);
        match pairs.find_map(|(text, position)| text.filter(|_| position.is_none())) {
            Some(text) => Err(bad_label(constant(&operands, 2), text)),
            None => Ok(texts.clone()),
        }
    })
}

pub(super) fn label(operands: Operands) -> Result<ArrayRef> {
    let labels = Vec::from_iter(constant(&operands, 1).split_terminator(SEPARATOR));
    let label = |position: Option<i32>| labels.get(position? as usize);
    map_items(&operands.array(0)?, |positions| {
        Ok(Arc::new(StringArray::from_iter(positions.as_primitive::<Int32Type>().iter().map(label))))
    })
}
