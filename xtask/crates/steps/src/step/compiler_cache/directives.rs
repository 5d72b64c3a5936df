//! Reads what a source says about other files, without preprocessing it. Every branch counts, and
//! taking too much is safe.

/// From each `#` to the end of its line, with the lines that continue it.
pub(super) fn in_text(mut text: &[u8]) -> Vec<&[u8]> {
    let mut directives = Vec::new();
    while let Some(start) = memchr::memchr(b'#', text) {
        let rest = &text[start..];
        let is_continued = |end: usize| rest[..end].trim_ascii_end().ends_with(b"\\");
        let end = memchr::memchr_iter(b'\n', rest).find(|end| !is_continued(*end));
        let (directive, after) = rest.split_at(end.unwrap_or(rest.len()));
        directives.push(directive);
        text = after;
    }
    directives
}

/// What stands between quotes or angle brackets.
pub(super) fn quoted(directive: &str) -> impl Iterator<Item = &str> {
    let in_quotes = directive.split('"').skip(1).step_by(2);
    let after_brackets = directive.split('<').skip(1);
    in_quotes.chain(after_brackets.filter_map(|rest| Some(rest.split_once('>')?.0)))
}

/// Whether it asks `__has_include` about a name that macros put together.
pub(super) fn probes_computed_name(directive: &str) -> bool {
    let directive = directive.to_ascii_lowercase();
    // A macro such as `FMT_HAS_INCLUDE(x)` only passes a name on, and its callers are looked at.
    let defined = operand_of("define", &directive).and_then(|rest| rest.split('(').next());
    if defined.is_some_and(|name| !name.contains(' ') && name.contains("has_include")) {
        return false;
    }
    let mut after_probes = directive.split("has_include").skip(1);
    after_probes.any(|rest| {
        let rest = rest.trim_start_matches("_next").trim_start();
        rest.strip_prefix('(').is_some_and(|it| !is_literal(it))
    })
}

/// Whether it is an `#include` of a macro.
pub(super) fn includes_computed_name(directive: &str) -> bool {
    let Some(rest) = operand_of("include_next", directive).or(operand_of("include", directive))
    else {
        return false;
    };
    let is_apart = directive[..directive.len() - rest.len()].ends_with([' ', '\t']);
    // Several words are prose in a comment.
    let name = rest.split(['(', '/']).next().unwrap_or(rest).trim_end();
    is_apart && !is_literal(rest) && !name.contains(' ')
}

/// Without the backslashes that continue it, and their line breaks.
pub(super) fn on_one_line(directive: &[u8]) -> String {
    let text = String::from_utf8_lossy(directive);
    let continued = |line| str::trim_end(line).strip_suffix('\\').unwrap_or(line);
    text.lines().map(continued).collect()
}

/// Whether it holds `.incbin` or `.include`, with which the assembler reads a file.
pub(super) fn has_assembler_include(text: &[u8]) -> bool {
    let starts = [b".i", b".I"].map(|start| memchr::memmem::find_iter(text, start));
    starts.into_iter().flatten().any(|at| {
        let after = |word: &str| {
            let (start, rest) = text[at..].split_at_checked(word.len())?;
            start.eq_ignore_ascii_case(word.as_bytes()).then_some(rest)
        };
        let is_operand = |rest: &[u8]| matches!(rest.trim_ascii_start(), [b'"' | b'\\', ..]);
        after(".incbin").is_some() || after(".include").is_some_and(is_operand)
    })
}

fn operand_of<'a>(keyword: &str, directive: &'a str) -> Option<&'a str> {
    let rest = directive.strip_prefix('#')?.trim_start();
    Some(rest.strip_prefix(keyword)?.trim_start())
}

fn is_literal(operand: &str) -> bool {
    operand.trim_start().starts_with(['"', '<'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_spell_a_header_is_found() {
        let text = "#include <a/b.h>\r\n  # include \"c d.h\"\nputs(\"no\");\n\
            #if X < 2 && \\\r\n  HAS_INCLUDE(<e.h>)\n/* */ #define F \"f.h\"";
        let found: Vec<_> = in_text(text.as_bytes())
            .into_iter()
            .flat_map(|directive| quoted(str::from_utf8(directive).unwrap()))
            .collect();
        assert_eq!(found, ["a/b.h", "c d.h", "e.h", "f.h"]);
    }

    #[test]
    fn a_name_that_macros_put_together_is_told_from_one_that_is_spelt_out() {
        for (directive, probes, includes) in [
            ("#if __has_include(STR(BOARD.h))", true, false),
            ("#if FMT_HAS_INCLUDE (NAME)", true, false),
            ("#define EXISTS(x) __has_include_next(x)", true, false),
            ("#define FMT_HAS_INCLUDE(x) __has_include(x)", false, false),
            (
                "#if defined(__has_include) && __has_include( <a.h>)",
                false,
                false,
            ),
            ("# include STR(BOARD.h) // why", false, true),
            ("#include NAME", false, true),
            ("#include STR (BOARD.h)", false, true),
            ("#include_next NAME", false, true),
            ("#include \\\r\n  NAME", false, true),
            ("#if __has_include \\\n  (NAME)", true, false),
            ("#includes", false, false),
            ("#include <a/b.h>", false, false),
            ("#include this in a comment", false, false),
        ] {
            let directive = &on_one_line(directive.as_bytes());
            assert_eq!(probes_computed_name(directive), probes, "{directive}");
            assert_eq!(includes_computed_name(directive), includes, "{directive}");
        }
    }

    #[test]
    fn the_assemblers_includes_are_found_in_any_case() {
        for text in [
            r#"".INCBIN \"a\"""#,
            r#"".include\t\"a\"""#,
            r#"".Include " A"#,
        ] {
            assert!(has_assembler_include(text.as_bytes()), "{text}");
        }
        assert!(!has_assembler_include(b"set.include(1); a.include = b.i"));
    }
}
