//! Reads the data that `stillpoint visualize` embeds in its page.

use serde_json::Value;

/// Returns the data of each `article` element of the class `class_name`. There is one element for each run.
fn parse_run_data(page: &str, class_name: &str) -> Vec<Value> {
    let parse_article = |article: &str| {
        let (_, rest) = article.split_once(r#"<script type="application/json">"#).unwrap();
        serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
    };
    page.split(&format!(r#"<article class="{class_name}">"#)).skip(1).map(parse_article).collect()
}

/// Returns the sentence of each step, for each run.
pub fn parse_step_sentences(page: &str) -> Vec<Vec<String>> {
    let list_sentences = |run: &Value| {
        run["steps"]
            .as_array()
            .unwrap()
            .iter()
            .map(|step| step["text"].as_str().unwrap().to_owned())
            .collect()
    };
    parse_run_data(page, "steps").iter().map(list_sentences).collect()
}

/// Returns the heap maps of each run: one before and one after each collection, and one at the end.
pub fn parse_heap_maps(page: &str) -> Vec<Vec<Value>> {
    parse_run_data(page, "map").into_iter().map(|maps| serde_json::from_value(maps).unwrap()).collect()
}
