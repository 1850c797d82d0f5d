"""A table with every filterable type, seeded random predicates over it, and DuckDB as the oracle."""

from datetime import date, datetime, timedelta
from decimal import Decimal
from random import Random

import duckdb
import pyarrow as pa

WORDS = ["boot", "Boot", "sneaker", "", "a_b", "a%b", "a\\b", "it's", "é漢", "two\nlines", "a.b", "axb"]
PATTERNS = ["b%", "%o%", "_oot", "%", "", "a_b", "a\\b", "a.b", "%s", "two%", "__", "%\\%"]
OPERATORS = ["=", "!=", "<>", "<", "<=", ">", ">="]
FIRST_DAY = date(2020, 1, 1)
FIRST_MOMENT = datetime(2020, 1, 1)


def generate_table(row_count, seed=0):
    random = Random(seed)

    def generate_column(generate_value, column_type):
        values = [None if random.random() < 0.15 else generate_value() for _ in range(row_count)]
        return pa.array(values, column_type)

    def generate_tags():
        return random.choices([*WORDS[:4], None], k=random.randrange(4))

    columns = {
        "stock": generate_column(lambda: random.randint(-3, 3), pa.int8()),
        "views": generate_column(lambda: random.randrange(5000), pa.uint32()),
        "large": generate_column(lambda: 2**60 + random.randrange(5000), pa.int64()),
        "price": generate_column(lambda: random.randrange(-500, 5000) / 100, pa.float64()),
        "score": generate_column(lambda: random.randrange(-5, 20) / 10, pa.float32()),
        "tax": generate_column(lambda: Decimal(random.randrange(300)) / 100, pa.decimal128(9, 2)),
        "title": generate_column(lambda: random.choice(WORDS), pa.string()),
        "category": generate_column(lambda: random.choice(WORDS), pa.string()).dictionary_encode(),
        "in_stock": generate_column(lambda: random.random() < 0.5, pa.bool_()),
        "day": generate_column(lambda: FIRST_DAY + timedelta(random.randrange(10)), pa.date32()),
        "taken_at": generate_column(
            lambda: FIRST_MOMENT + timedelta(minutes=5 * random.randrange(2880)), pa.timestamp("us")
        ),
        "tags": generate_column(generate_tags, pa.list_(pa.string())),
    }
    return pa.table(columns)


def quote_string(text):
    return "'" + text.replace("'", "''") + "'"


def generate_literal(random, column):
    if random.random() < 0.05:
        return "null"
    match column:
        case "stock":
            return random.choice([str(random.randint(-4, 4)), "1.5", "-0.5", "300", "-300", "2.0"])
        case "views":
            return random.choice([str(random.randrange(5000)), "-1", "2500.5", "99999999999"])
        case "large":
            return str(2**60 + random.randrange(5000))
        case "price":
            return random.choice([str(random.randrange(-500, 5000) / 100), "30", "0", "2.5e1"])
        case "score":
            return str(random.randrange(-5, 20) / 10)
        case "tax":
            return random.choice([str(random.randrange(300) / 100), "1.005", "2"])
        case "in_stock":
            return random.choice(["true", "false"])
        case "day" | "taken_at":
            day = FIRST_DAY + timedelta(random.randrange(10))
            return random.choice(
                [f"date '{day}'", f"timestamp '{day} 12:30:00'", f"timestamp '{day} 00:00:00.5'"]
            )
        case _:
            return quote_string(random.choice(WORDS))


def generate_condition(random):
    column = random.choice(
        [
            "stock",
            "views",
            "large",
            "price",
            "score",
            "tax",
            "title",
            "category",
            "in_stock",
            "day",
            "taken_at",
        ]
    )
    first, second, third = (generate_literal(random, column) for _ in range(3))
    operator = random.choice(OPERATORS)
    negation = random.choice(["", "not "])
    pattern = quote_string(random.choice(PATTERNS))
    escaped_pattern = random.choice(["'a!_b'", "'%!%%'"])
    string_column = random.choice(["title", "category"])
    word, other_word = map(quote_string, random.choices(WORDS[:5], k=2))
    left, right = random.choice(
        [("stock", "price"), ("views", "stock"), ("title", "category"), ("day", "taken_at")]
    )
    return random.choice(
        [
            f"{column} {operator} {first}",
            f"{column} {operator} {first}",
            f"{first} {operator} {column}",
            f"{left} {operator} {right}",
            f"{column} {negation}in ({first}, {second}, {third})",
            f"{column} {negation}between {first} and {second}",
            f"{random.choice([column, 'tags'])} is {negation}null",
            f"{column} is {negation}distinct from {first}",
            random.choice(
                [
                    "in_stock",
                    f"in_stock is {negation}true",
                    f"in_stock is {negation}false",
                    "true",
                    "null",
                    "1 = 1",
                ]
            ),
            f"{string_column} {negation}{random.choice(['like', 'ilike'])} {pattern}",
            f"{string_column} {negation}like {escaped_pattern} escape '!'",
            random.choice(
                [f"list_contains(tags, {word})", f"array_contains(tags, {word})", f"{word} {negation}in tags"]
            ),
            f"{random.choice(['list_has_any', 'list_has_all'])}(tags, [{word}, {other_word}])",
        ]
    )


def generate_filter(random, depth=3):
    if depth == 0 or random.random() < 0.3:
        return generate_condition(random)
    if random.random() < 0.3:
        return f"not ({generate_filter(random, depth - 1)})"
    template = random.choice(["({}) and ({})", "({}) or ({})", "{} and {}", "{} OR {}"])
    return template.format(generate_filter(random, depth - 1), generate_filter(random, depth - 1))


class DuckDbOracle:
    def __init__(self, table):
        self._connection = duckdb.connect(config={"threads": 1})
        self._connection.register("source", table.append_column("row", pa.array(range(len(table)))))
        self._connection.execute("create table items as select * from source")

    def find_rows(self, where):
        result = self._connection.execute(f"select row from items where {where} order by row")
        return result.fetchnumpy()["row"].tolist()
