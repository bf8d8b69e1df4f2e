//! The definitions of constraints, indexes, defaults and views, as PostgreSQL prints them.

use kindred_catalog::access::Condition;
use kindred_catalog::{
    Column, ColumnDefault, ColumnId, Deferral, ForeignKey, IndexItem, IndexValue, ReferentialAction, Result,
    SqlError, SqlState, Table,
};

use super::directory::{Class, Index, Rule, column_names};
use super::scene::Scene;
use super::spelling::{Place, literal};
use super::value::Oid;
use crate::names::quoted;

/// Where PostgreSQL keeps an expression's tree, Kindred shows only what the tree belongs to, such as
/// `{Check 123}`. So no expression is printed until `pg_get_expr` asks for it.
#[derive(Clone, Copy, Debug)]
pub enum Tree {
    Default,
    Check,
    Items,
    Predicate,
    Using,
    WithCheck,
}

impl Tree {
    const ALL: [Self; 6] =
        [Self::Default, Self::Check, Self::Items, Self::Predicate, Self::Using, Self::WithCheck];

    pub fn of(self, oid: Oid) -> String {
        format!("{{{self:?} {oid}}}")
    }

    pub fn read(text: &str) -> Result<(Self, Oid)> {
        let parts = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')?.split_once(' '));
        let read = parts.and_then(|(kind, oid)| {
            Self::ALL.into_iter().find(|tree| format!("{tree:?}") == kind).zip(oid.parse().ok())
        });
        read.ok_or_else(|| {
            SqlError::new(SqlState::INVALID_PARAMETER_VALUE, "the text is not an expression of the catalog")
        })
    }
}

pub fn action_name(action: ReferentialAction) -> &'static str {
    match action {
        ReferentialAction::NoAction => "NO ACTION",
        ReferentialAction::Restrict => "RESTRICT",
        ReferentialAction::Cascade => "CASCADE",
        ReferentialAction::SetNull => "SET NULL",
        ReferentialAction::SetDefault => "SET DEFAULT",
    }
}

fn column_list(table: &Table, columns: &[ColumnId]) -> String {
    column_names(table, columns).into_iter().map(quoted).collect::<Vec<_>>().join(", ")
}

fn included(index: &Index) -> String {
    match column_list(&index.table, &index.definition.included) {
        none if none.is_empty() => none,
        list => format!(" INCLUDE ({list})"),
    }
}

impl Scene {
    /// `pg_get_expr`.
    pub fn tree_text(&self, tree: Tree, oid: Oid, is_pretty: bool) -> Result<Option<String>> {
        let directory = self.directory();
        let text = |table: &Table, sql| self.expression_text(sql, Place::Row(table, &table.name), is_pretty);
        match (tree, directory.index(oid), directory.policy(oid)) {
            (Tree::Default, ..) if let Some(own) = directory.default_value(oid) => {
                self.default_text(&own.table.columns[own.position], is_pretty)
            }
            (Tree::Check, ..)
                if let Some(own) = directory.constraint(oid)
                    && let Rule::Check(check) = &own.rule =>
            {
                text(&own.table, &check.condition).map(Some)
            }
            (Tree::Items, Some((_, index)), _) => {
                let texts = index.definition.items.iter().filter_map(|item| match &item.value {
                    IndexValue::Expression { sql, .. } => Some(text(&index.table, sql)),
                    IndexValue::Column(_) => None,
                });
                Ok(Some(texts.collect::<Result<Vec<_>>>()?.join(", ")))
            }
            (Tree::Predicate, Some((_, index)), _) => {
                index.definition.condition.as_ref().map(|sql| text(&index.table, sql)).transpose()
            }
            (Tree::Using | Tree::WithCheck, _, Some(entry)) => {
                let policy = self.policy(entry);
                let condition = if matches!(tree, Tree::Using) { policy.using } else { policy.check };
                let text = |Condition { alias, sql }| {
                    self.expression_text(&sql, Place::Row(&entry.table, &alias), is_pretty)
                };
                condition.map(text).transpose()
            }
            _ => Ok(None),
        }
    }

    /// An identity is no default.
    pub fn default_text(&self, column: &Column, is_pretty: bool) -> Result<Option<String>> {
        Ok(match &column.default {
            Some(ColumnDefault::Expression(sql)) => {
                Some(self.expression_text(sql, Place::Default(column.sql_type), is_pretty)?)
            }
            Some(ColumnDefault::Sequence(sequence, None)) => {
                Some(format!("nextval({}::regclass)", literal(&self.relation_name(*sequence))))
            }
            _ => None,
        })
    }

    /// `pg_get_constraintdef`.
    pub fn constraint_definition(&self, oid: Oid, is_pretty: bool) -> Result<Option<String>> {
        let Some(own) = self.directory().constraint(oid) else { return Ok(None) };
        let columns = column_list(&own.table, &own.columns);
        let text = match &own.rule {
            Rule::Key { is_primary, index, .. } => {
                let included =
                    self.directory().index(*index).map(|(_, index)| included(index)).unwrap_or_default();
                format!("{} ({columns}){included}", if *is_primary { "PRIMARY KEY" } else { "UNIQUE" })
            }
            Rule::Check(_) => {
                format!("CHECK ({})", self.tree_text(Tree::Check, oid, is_pretty)?.unwrap_or_default())
            }
            Rule::References(key) => format!("FOREIGN KEY ({columns}) REFERENCES {}", self.referenced(key)),
            Rule::NotNull => format!("NOT NULL {columns}"),
        };
        Ok(Some(if own.is_validated() { text } else { text + " NOT VALID" }))
    }

    fn referenced(&self, key: &ForeignKey) -> String {
        let columns = self.catalog().table(key.parent).map(|parent| column_list(parent, &key.parent_columns));
        let mut text = format!("{}({})", self.relation_name(key.parent), columns.unwrap_or_default());
        text += if key.match_full { " MATCH FULL" } else { "" };
        for (event, action) in [("UPDATE", key.on_update), ("DELETE", key.on_delete)] {
            if action != ReferentialAction::NoAction {
                text += &format!(" ON {event} {}", action_name(action));
            }
        }
        text + match key.deferral {
            Deferral::NotDeferrable => "",
            Deferral::InitiallyImmediate => " DEFERRABLE",
            Deferral::InitiallyDeferred => " DEFERRABLE INITIALLY DEFERRED",
        }
    }

    fn item_value(&self, table: &Table, item: &IndexItem, is_pretty: bool) -> Result<String> {
        match &item.value {
            IndexValue::Column(id) => Ok(column_list(table, &[*id])),
            IndexValue::Expression { sql, .. } => {
                self.expression_text(sql, Place::IndexItem(table), is_pretty)
            }
        }
    }

    /// `pg_get_indexdef`: the whole statement for `number` 0, and else just that column.
    pub fn index_definition(&self, oid: Oid, number: i64, is_pretty: bool) -> Result<Option<String>> {
        let Some((class, index)) = self.directory().index(oid) else { return Ok(None) };
        let (table, items) = (&index.table, &index.definition.items);
        if number != 0 {
            let at = usize::try_from(number - 1).unwrap_or(usize::MAX);
            let included =
                || index.included().nth(at - items.len()).map(|at| quoted(&table.columns[at].name));
            return match items.get(at) {
                Some(item) => self.item_value(table, item, is_pretty).map(Some),
                None => Ok(Some(included().unwrap_or_default())),
            };
        }
        let item = |item: &IndexItem| {
            let class = self.directory().operator_class(index, item).filter(|class| !class.is_default);
            let class = class.map(|class| format!(" {}", quoted(&class.name))).unwrap_or_default();
            let order = match (item.is_descending, item.nulls_first) {
                (false, false) => "",
                (false, true) => " NULLS FIRST",
                (true, false) => " DESC NULLS LAST",
                (true, true) => " DESC",
            };
            Ok(format!("{}{class}{order}", self.item_value(table, item, is_pretty)?))
        };
        let condition = self.tree_text(Tree::Predicate, oid, is_pretty)?.map(|text| format!(" WHERE {text}"));
        Ok(Some(format!(
            "CREATE {}INDEX {} ON {} USING {} ({}){}{}",
            if index.is_unique { "UNIQUE " } else { "" },
            quoted(&class.name),
            if is_pretty {
                self.relation_name(table.object)
            } else {
                self.qualified(class.namespace, &table.name)
            },
            index.definition.method,
            items.iter().map(item).collect::<Result<Vec<_>>>()?.join(", "),
            included(index),
            condition.unwrap_or_default(),
        )))
    }

    /// `pg_get_viewdef`. The system's views are not written in SQL.
    pub fn view_definition(&self, class: &Class) -> Result<Option<String>> {
        class.view().map(|view| Ok(format!(" {};", self.query_text(view)?))).transpose()
    }
}
