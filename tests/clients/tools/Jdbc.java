import java.math.BigDecimal;
import java.sql.*;
import java.time.LocalDate;
import java.util.*;

/** Prints the metadata of the first URL's database, and what it does in the second's. */
public class Jdbc {
    public static void main(String[] urls) throws SQLException {
        try (Connection connection = DriverManager.getConnection(urls[0])) {
            describe(connection);
        }
        try (Connection connection = DriverManager.getConnection(urls[1])) {
            write(connection);
        }
    }

    static void describe(Connection connection) throws SQLException {
        DatabaseMetaData all = connection.getMetaData();
        print("schemas", all.getSchemas(null, "sal%"));
        print("tables", all.getTables(null, "sales", "%", null));
        print("columns", all.getColumns(null, "public", "customer", "%"));
        print("columns", all.getColumns(null, "sales", "%", "%"));
        print("primary key", all.getPrimaryKeys(null, "sales", "line"));
        print("imported keys", all.getImportedKeys(null, "sales", "line"));
        print("exported keys", all.getExportedKeys(null, "public", "customer"));
        print("indexes", all.getIndexInfo(null, "sales", "order", false, true), "CARDINALITY", "PAGES");
        print("row identifier", all.getBestRowIdentifier(null, "sales", "line", 0, false));
        print("privileges", all.getTablePrivileges(null, "sales", "line"));
        print("functions", all.getFunctions(null, "public", "%"));
        print("procedures", all.getProcedures(null, "public", "%"));
        print("types", all.getUDTs(null, "sales", "status", null));
        System.out.println(all.getMaxColumnNameLength() + " " + all.getMaxColumnsInIndex() + " " + connection.getSchema());
        System.out.println(all.getTypeInfo().next() + " " + all.getCatalogs().next() + " " + all.getSQLKeywords().contains("ilike"));
        ResultSetMetaData columns = connection.prepareStatement("SELECT email, tags, profile FROM customer").getMetaData();
        for (int at = 1; at <= columns.getColumnCount(); at++) {
            System.out.println(columns.getColumnTypeName(at) + " " + columns.getPrecision(at));
        }
    }

    static void write(Connection connection) throws SQLException {
        Statement statement = connection.createStatement();
        statement.execute("CREATE TABLE item (id SERIAL PRIMARY KEY, name TEXT, price NUMERIC(8, 2), day DATE, sizes INTEGER[])");
        connection.setAutoCommit(false);
        String text = "INSERT INTO item (name, price, day, sizes) VALUES (?, ?, ?, ?)";
        PreparedStatement insert = connection.prepareStatement(text, Statement.RETURN_GENERATED_KEYS);
        for (int number = 1; number <= 250; number++) {
            insert.setString(1, "né " + number);
            insert.setBigDecimal(2, BigDecimal.valueOf(number, 1));
            insert.setObject(3, LocalDate.of(2026, 1, 1).plusDays(number));
            insert.setArray(4, connection.createArrayOf("int4", new Integer[] {number, null}));
            insert.addBatch();
        }
        System.out.println("inserted " + Arrays.stream(insert.executeBatch()).sum());
        print("keys", insert.getGeneratedKeys());
        connection.commit();

        statement.setFetchSize(40);
        int count = 0, sum = 0;
        for (ResultSet rows = statement.executeQuery("SELECT id FROM item"); rows.next(); count++) {
            sum += rows.getInt(1);
        }
        System.out.println("fetched " + count + " rows that sum to " + sum);

        statement.execute("CREATE TEMPORARY TABLE cheap ON COMMIT DROP AS SELECT * FROM item WHERE price < 1");
        PreparedStatement lookUp = connection.prepareStatement("SELECT * FROM cheap WHERE id = ?");
        // From the fifth run on, the driver prepares the statement and reads binary results.
        for (int id = 1; id <= 8; id++) {
            lookUp.setInt(1, id);
            ResultSet row = lookUp.executeQuery();
            row.next();
            Object[] sizes = (Object[]) row.getArray("sizes").getArray();
            System.out.println(row.getBigDecimal("price") + " " + row.getDate("day") + " " + Arrays.toString(sizes));
        }
        Savepoint before = connection.setSavepoint();
        try {
            statement.executeUpdate("INSERT INTO item (id) VALUES (1)");
        } catch (SQLException error) {
            System.out.println(error.getSQLState());
            connection.rollback(before);
        }
        System.out.println("deleted " + statement.executeUpdate("DELETE FROM item WHERE id IN (SELECT id FROM cheap)"));
        connection.commit();
        System.out.println(connection.isValid(0) + " " + connection.getTransactionIsolation());
    }

    static void print(String title, ResultSet rows, String... leftOut) throws SQLException {
        ResultSetMetaData columns = rows.getMetaData();
        while (rows.next()) {
            StringJoiner line = new StringJoiner("|", title + ": ", "");
            for (int at = 1; at <= columns.getColumnCount(); at++) {
                if (!List.of(leftOut).contains(columns.getColumnName(at).toUpperCase())) {
                    line.add(rows.getString(at));
                }
            }
            System.out.println(line);
        }
    }
}
