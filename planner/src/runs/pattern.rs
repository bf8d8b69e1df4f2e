//! `LIKE` with a constant pattern of words between `%` signs, such as `'%late%again%'`.
//!
//! The first word is searched for in a column's bytes as a whole, and only rows that have it are looked at.

use arrow::array::{Array, BooleanBufferBuilder, StringArray};
use arrow::buffer::BooleanBuffer;
use datafusion::common::ScalarValue;
use datafusion::physical_expr::expressions::{LikeExpr, Literal, NotExpr};
use memchr::memmem::Finder;

use crate::leaf::Expr;

#[derive(Debug)]
pub struct Pattern {
    /// At least one, and none is empty.
    words: Vec<Finder<'static>>,
    is_negated: bool,
}

impl Pattern {
    /// Also the text that `test` matches, if it is such a test.
    pub fn of(test: &Expr) -> Option<(Self, &Expr)> {
        let negation = test.downcast_ref::<NotExpr>();
        let like = negation.map_or(test, NotExpr::arg).downcast_ref::<LikeExpr>()?;
        let ScalarValue::Utf8(Some(pattern)) = like.pattern().downcast_ref::<Literal>()?.value() else {
            return None;
        };
        let words = pattern.strip_prefix('%')?.strip_suffix('%')?.split('%').filter(|word| !word.is_empty());
        let words: Vec<_> = words.map(|word| Finder::new(word).into_owned()).collect();
        let is_plain = !like.case_insensitive() && !pattern.contains(['_', '\\']) && !words.is_empty();
        is_plain.then(|| (Self { words, is_negated: like.negated() != negation.is_some() }, like.expr()))
    }

    /// The rows for which the test is true.
    pub fn test(&self, texts: &StringArray) -> BooleanBuffer {
        let (offsets, mut matching) = (texts.value_offsets(), BooleanBufferBuilder::new(texts.len()));
        let (bytes, mut row) = (&texts.value_data()[..offsets[texts.len()] as usize], 0);
        matching.append_n(texts.len(), false);
        while let Some(found) = self.words[0].find(&bytes[offsets[row] as usize..]) {
            let start = offsets[row] as usize + found;
            row += offsets[row + 1..].iter().take_while(|&&end| end as usize <= start).count();
            // The word may have begun in one row and ended in the next.
            let rest = bytes.get(start + self.words[0].needle().len()..offsets[row + 1] as usize);
            matching.set_bit(row, rest.is_some_and(|rest| self.has_later_words(rest)));
            row += 1;
        }
        let passed = if self.is_negated { !&matching.finish() } else { matching.finish() };
        texts.nulls().map_or(passed.clone(), |present| &passed & present.inner())
    }

    fn has_later_words(&self, text: &[u8]) -> bool {
        let after =
            |start: usize, word: &Finder| Some(start + word.find(&text[start..])? + word.needle().len());
        self.words[1..].iter().try_fold(0, after).is_some()
    }
}
