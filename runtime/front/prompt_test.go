package main

import "testing"

func TestRenderPrompt(t *testing.T) {
	conversation := []message{{"system", "s"}, {"user", "a"}, {"user", "b"}, {"assistant", "c"}, {"user", "{{ .System }}<"}}
	for _, c := range []struct {
		source   string
		messages []message
		want     string
	}{
		{"{{ .System }}{{ range .Messages }}|{{ .Content }}{{ if .ToolCalls }}!{{ end }}{{ end }}", conversation, "s|s|a\n\nb|c|{{ .System }}<"},
		{"{{ if .System }}S:{{ .System }} {{ end }}U:{{ .Prompt }} A:{{ .Response }};", conversation, "S:s U:a\n\nb A:c;U:{{ .System }}< A:"},
		{"U:{{ .Prompt }} A:{{ .Response }};", conversation[2:4], "U:b A:c"},
		{"[{{ .Prompt }}]", conversation[2:], "[b]c[{{ .System }}<]"},
	} {
		if got, err := renderPrompt(c.source, c.messages); got != c.want || err != nil {
			t.Errorf("%s: got %q, %v; want %q", c.source, got, err, c.want)
		}
	}
	if _, err := renderPrompt(`{{ range 100 }}{{ printf "%999999s" "" }}{{ end }}`, conversation); err == nil {
		t.Error("a prompt of 100 MB was rendered")
	}
}
