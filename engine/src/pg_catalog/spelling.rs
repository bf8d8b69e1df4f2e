//! Prints stored SQL so that, read again in this session, it means what it meant when it was written.
//!
//! ```text
//! stored    SELECT * FROM trade                  trade (id, price), then renamed and moved
//! printed   SELECT * FROM (SELECT id, cost AS price FROM past.deal) trade
//! ```
//!
//! Expressions also get PostgreSQL's brackets and the casts of its string constants, since schema
//! tools compare them as text.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, DataType, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName,
    Query, TableFactor, UnaryOperator, VisitMut, VisitorMut, visit_expressions_mut,
};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use kindred_catalog::{Reference, Result, SqlError, SqlType, StoredSql, Table, View};
use kindred_planner::sql::{identifier, name_parts, parse_each, parse_error, stored_query, type_spelt};

use super::scene::Scene;
use crate::names::{parts, quoted};

const SEQUENCE_FUNCTIONS: [&str; 3] = ["nextval", "currval", "setval"];
const GO_ON: ControlFlow<Infallible> = ControlFlow::Continue(());

/// Where an expression stands.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    /// It reads a row of this table, which it knows by this name.
    Row(&'a Table, &'a str),
    IndexItem(&'a Table),
    Default(SqlType),
}

pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// What prints as `text`.
fn verbatim(text: String) -> Ident {
    Ident::new(text)
}

fn string_of(expr: &Expr) -> Option<String> {
    if let Expr::Value(value) = expr { value.value.clone().into_string() } else { None }
}

/// How tightly an operator holds its operands. `None` for what is no operator.
fn precedence(expr: &Expr) -> Option<u8> {
    use BinaryOperator::{And, Divide, Eq, Gt, GtEq, Lt, LtEq, Minus, Modulo, Multiply, NotEq, Or, Plus};
    Some(match expr {
        Expr::BinaryOp { op: Or, .. } => 1,
        Expr::BinaryOp { op: And, .. } => 2,
        Expr::UnaryOp { op: UnaryOperator::Not, .. } => 3,
        Expr::BinaryOp { op: Eq | NotEq | Lt | LtEq | Gt | GtEq, .. }
        | Expr::IsNull(_)
        | Expr::IsNotNull(_)
        | Expr::IsTrue(_)
        | Expr::IsNotTrue(_)
        | Expr::IsFalse(_)
        | Expr::IsNotFalse(_)
        | Expr::IsDistinctFrom(..)
        | Expr::IsNotDistinctFrom(..)
        | Expr::Between { .. }
        | Expr::InList { .. }
        | Expr::AnyOp { .. }
        | Expr::AllOp { .. }
        | Expr::Like { .. }
        | Expr::ILike { .. } => COMPARISON,
        Expr::BinaryOp { op: Plus | Minus, .. } => 6,
        Expr::BinaryOp { op: Multiply | Divide | Modulo, .. } => 7,
        // Its own brackets stay, and so do those of its operands.
        Expr::BinaryOp { .. } => OTHER_OPERATOR,
        _ => return None,
    })
}

const COMPARISON: u8 = 4;
const OTHER_OPERATOR: u8 = 5;

fn is_atom(expr: &Expr) -> bool {
    matches!(
        expr,
        Expr::Identifier(_) | Expr::Value(_) | Expr::Function(_) | Expr::Nested(_) | Expr::Cast { .. }
    )
}

fn unwrap_if(expr: &mut Expr, is_safe: impl Fn(&Expr) -> bool) {
    while let Expr::Nested(inner) = expr
        && (is_atom(inner) || is_safe(inner))
    {
        *expr = (**inner).clone();
    }
}

/// Drops the brackets around the operands of `node` that change nothing.
fn drop_brackets(node: &mut Expr) -> ControlFlow<Infallible> {
    let own = precedence(node);
    let holds_tighter = |inner: &Expr| {
        own.zip(precedence(inner)).is_some_and(|(own, inner)| {
            inner > own && own != OTHER_OPERATOR && (own < COMPARISON || inner != OTHER_OPERATOR)
        })
    };
    match node {
        Expr::BinaryOp { left, right, .. } => {
            unwrap_if(left, |inner| holds_tighter(inner) || own <= Some(2) && precedence(inner) == own);
            unwrap_if(right, holds_tighter);
        }
        Expr::UnaryOp { op: UnaryOperator::Not, expr } | Expr::IsNull(expr) | Expr::IsNotNull(expr) => {
            unwrap_if(expr, holds_tighter);
        }
        Expr::Nested(inner) => unwrap_if(inner, |_| true),
        _ => {}
    }
    GO_ON
}

/// Puts brackets around every operator, and one pair around a chain of `AND` or of `OR`.
fn add_brackets(node: &mut Expr) -> ControlFlow<Infallible> {
    let own = precedence(node);
    match node {
        Expr::Nested(inner) if matches!(**inner, Expr::Nested(_)) => *node = (**inner).clone(),
        Expr::BinaryOp { left, op: BinaryOperator::And | BinaryOperator::Or, .. } => {
            unwrap_if(left, |inner| precedence(inner) == own);
        }
        _ => {}
    }
    if own.is_some() {
        let bare = std::mem::replace(node, Expr::Identifier(verbatim(String::new())));
        *node = Expr::Nested(Box::new(bare));
    }
    GO_ON
}

/// The names of one query's `WITH`, which hide tables of the same names.
struct CommonTables {
    names: Vec<String>,
    /// A table of the list is in sight once its own query has been passed.
    in_sight: usize,
}

struct Respeller<'a> {
    scene: &'a Scene,
    sql: &'a StoredSql,
    row: Option<(&'a Table, &'a str)>,
    queries: Vec<CommonTables>,
    /// Every name in the text, and `*` if it has one or a natural join.
    words: Vec<String>,
}

impl<'a> Respeller<'a> {
    fn new(scene: &'a Scene, sql: &'a StoredSql, row: Option<(&'a Table, &'a str)>) -> Self {
        let tokens = Tokenizer::new(&PostgreSqlDialect {}, &sql.text).tokenize().unwrap_or_default();
        let word = |pair: &[Token]| match pair {
            [_, Token::Word(word)] if word.value.eq_ignore_ascii_case("natural") => Some("*".to_owned()),
            [_, Token::Word(word)] => {
                Some(identifier(&Ident { quote_style: word.quote_style, ..word.value.as_str().into() }))
            }
            [before, Token::Mul] if *before != Token::LParen => Some("*".to_owned()),
            _ => None,
        };
        Self { scene, sql, row, queries: Vec::new(), words: tokens.windows(2).filter_map(word).collect() }
    }

    fn reference(&self, parts: &[String]) -> Option<&'a Reference> {
        let (name, before) = parts.split_last()?;
        self.sql.references.iter().find(|known| known.name == *name && known.schema.as_ref() == before.last())
    }

    /// The query that gives a table or view the columns that it had, unless its name alone will do.
    fn as_remembered(&self, reference: &Reference) -> Option<Box<Query>> {
        let now = Reference::new(None, "", self.scene.catalog().get(reference.object)?).columns;
        let is_used = |name: &str| self.words.iter().any(|word| word == name || word == "*");
        let current = |id| now.iter().find(|column| column.id == id).map(|column| &column.name);
        let had = |name: &str, id| reference.columns.iter().any(|known| known.id == id && known.name == name);
        let is_same = now.iter().all(|column| had(&column.name, column.id) || !is_used(&column.name))
            && reference.columns.iter().all(|known| current(known.id) == Some(&known.name) || !known.is_read);
        if is_same {
            return None;
        }
        let outputs = reference.columns.iter().filter_map(|known| match current(known.id)? {
            name if *name == known.name => Some(quoted(name)),
            name => Some(format!("{} AS {}", quoted(name), quoted(&known.name))),
        });
        let text = format!(
            "SELECT {} FROM {}",
            outputs.collect::<Vec<_>>().join(", "),
            self.scene.relation_name(reference.object)
        );
        stored_query(&StoredSql { text, ..StoredSql::default() }).ok()
    }

    fn type_of(&self, data_type: &DataType) -> Option<SqlType> {
        let find = |schema: Option<&str>, name: &str| {
            Some(self.reference(&Vec::from_iter(schema.into_iter().chain([name]).map(str::to_owned)))?.object)
        };
        type_spelt(data_type, &find).ok()
    }

    /// The column of the row that a name in the stored text means.
    fn column(&self, name: &Ident) -> Option<&'a kindred_catalog::Column> {
        let (table, _) = self.row?;
        let (_, id) = self.sql.columns.iter().find(|(known, _)| *known == identifier(name))?;
        Some(&table.columns[table.position_of(*id)?])
    }

    /// Gives a string that is compared with a column the type that it is read as.
    fn type_operand(&self, column: &Expr, other: &mut Expr) {
        if let Expr::Identifier(name) = column
            && let (Some(column), Some(text)) = (self.column(name), string_of(other))
            && self.queries.is_empty()
        {
            let of =
                if matches!(column.sql_type, SqlType::Varchar(_)) { SqlType::Text } else { column.sql_type };
            *other = self.scene.typed_literal(&text, of);
        }
    }

    fn respell_call(&self, call: &mut ast::Function) {
        let Ok(name) = parts(&call.name) else { return };
        let FunctionArguments::List(list) = &mut call.args else {
            if let ([word], FunctionArguments::None) = (name.as_slice(), &call.args) {
                call.name = ObjectName::from(verbatim(word.to_uppercase()));
            }
            return;
        };
        if name.last().is_some_and(|name| SEQUENCE_FUNCTIONS.contains(&name.as_str()))
            && let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(first))) = list.args.first_mut()
            && let Some(text) = string_of(if let Expr::Cast { expr, .. } = &*first { expr } else { first })
            && let Some(sequence) = name_parts(&text).ok().and_then(|parts| self.reference(&parts))
        {
            let name = literal(&self.scene.relation_name(sequence.object));
            *first = Expr::Identifier(verbatim(format!("{name}::regclass")));
        }
        for part in &mut call.name.0 {
            if let ast::ObjectNamePart::Identifier(part @ Ident { quote_style: None, .. }) = part {
                part.value.make_ascii_lowercase();
            }
        }
    }
}

impl VisitorMut for Respeller<'_> {
    type Break = Infallible;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Infallible> {
        let names: Vec<_> = query
            .with
            .iter()
            .flat_map(|with| &with.cte_tables)
            .map(|own| identifier(&own.alias.name))
            .collect();
        let is_recursive = query.with.as_ref().is_some_and(|with| with.recursive);
        self.queries.push(CommonTables { in_sight: if is_recursive { names.len() } else { 0 }, names });
        GO_ON
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Infallible> {
        self.queries.pop();
        if let Some(outer) = self.queries.last_mut() {
            outer.in_sight = outer.names.len().min(outer.in_sight + 1);
        }
        GO_ON
    }

    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Infallible> {
        let TableFactor::Table { name, alias, args: None, .. } = factor else { return GO_ON };
        let written = parts(name).unwrap_or_default();
        let is_common = self
            .queries
            .iter()
            .any(|own| matches!(&written[..], [name] if own.names[..own.in_sight].contains(name)));
        let Some(reference) = self.reference(&written).filter(|_| !is_common) else { return GO_ON };
        let Some(object) = self.scene.catalog().get(reference.object) else { return GO_ON };
        let subquery = self.as_remembered(reference);
        if subquery.is_some() || object.name() != reference.name {
            let name = verbatim(quoted(&reference.name));
            alias.get_or_insert(ast::TableAlias { explicit: false, name, columns: Vec::new(), at: None });
        }
        // A table of `WITH` would hide one that needs no schema otherwise.
        let is_hidden = self.queries.iter().any(|own| own.names.iter().any(|name| name == object.name()));
        let shown = match is_hidden {
            true => self.scene.qualified(self.scene.oid(object.identity().1), object.name()),
            false => self.scene.relation_name(reference.object),
        };
        match subquery {
            Some(subquery) => {
                *factor = TableFactor::Derived { lateral: false, subquery, alias: alias.take(), sample: None }
            }
            None => *name = ObjectName::from(verbatim(shown)),
        }
        GO_ON
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        let is_comparison = precedence(expr) == Some(COMPARISON);
        match expr {
            Expr::BinaryOp { left, right, .. } if is_comparison => {
                self.type_operand(left, right);
                self.type_operand(right, left);
            }
            Expr::Function(call) => self.respell_call(call),
            _ => {}
        }
        GO_ON
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        match expr {
            Expr::Identifier(name)
                if self.queries.is_empty()
                    && let Some(column) = self.column(name) =>
            {
                *name = verbatim(quoted(&column.name));
            }
            Expr::CompoundIdentifier(parts) => {
                // The table may have another schema by now, and its alias has none.
                parts.drain(..parts.len().saturating_sub(2));
                if let ([alias, name], Some((table, known))) = (parts.as_mut_slice(), self.row)
                    && identifier(alias) == known
                    && let Some(column) = self.column(name)
                {
                    (*alias, *name) = (verbatim(quoted(&table.name)), verbatim(quoted(&column.name)));
                }
            }
            Expr::Cast { data_type, .. } | Expr::TypedString(ast::TypedString { data_type, .. })
                if let Some(of) = self.type_of(data_type) =>
            {
                *data_type =
                    DataType::Custom(ObjectName::from(verbatim(self.scene.type_text(of))), Vec::new());
            }
            Expr::Value(_) if let Some(text) = string_of(expr) => {
                *expr = Expr::Identifier(verbatim(literal(&text)))
            }
            _ => {}
        }
        GO_ON
    }
}

impl Scene {
    fn typed_literal(&self, text: &str, of: SqlType) -> Expr {
        Expr::Identifier(verbatim(format!("{}::{}", literal(text), self.type_text(of.base()))))
    }

    pub fn expression_text(&self, sql: &StoredSql, place: Place, is_pretty: bool) -> Result<String> {
        let parsed = parse_each(&sql.text, |parser| parser.parse_expr().map_err(parse_error))?.pop();
        let mut expr = parsed.ok_or_else(|| SqlError::internal("a stored expression is empty"))?;
        let _ = visit_expressions_mut(&mut expr, drop_brackets);
        unwrap_if(&mut expr, |_| true);
        let row = match place {
            Place::Row(table, alias) => Some((table, alias)),
            Place::IndexItem(table) => Some((table, table.name.as_str())),
            Place::Default(of) if let Some(text) = string_of(&expr) => {
                return Ok(self.typed_literal(&text, of).to_string());
            }
            Place::Default(_) => None,
        };
        let is_call = matches!(expr, Expr::Function(_));
        let _ = expr.visit(&mut Respeller::new(self, sql, row));
        if !is_pretty {
            let _ = visit_expressions_mut(&mut expr, add_brackets);
        }
        Ok(if matches!(place, Place::IndexItem(_)) && !is_call {
            format!("({expr})")
        } else {
            expr.to_string()
        })
    }

    /// Its outputs have the names of the view's columns.
    pub fn query_text(&self, view: &View) -> Result<String> {
        let mut query = stored_query(&view.query)?;
        let _ = query.visit(&mut Respeller::new(self, &view.query, None));
        let names = || view.columns.iter().map(|(name, _)| name);
        if names().eq(view.query.columns.iter().map(|(name, _)| name)) {
            return Ok(query.to_string());
        }
        let names = names().map(|name| quoted(name)).collect::<Vec<_>>().join(", ");
        Ok(format!("SELECT {names} FROM ({query}) {} ({names})", quoted(&view.name)))
    }
}
