package main

import "testing"

// The last message looks like a template, and must stay text.
var testConversation = []message{
	{"system", "s"},
	{"user", "a"},
	{"user", "b"},
	{"assistant", "c"},
	{"user", "{{ .System }}<"},
}

func TestRenderPrompt(t *testing.T) {
	cases := []struct {
		name     string
		source   string
		messages []message
		want     string
	}{
		{
			name: "a template that ranges over the messages",
			source: "{{ .System }}" +
				"{{ range .Messages }}|{{ .Content }}{{ if .ToolCalls }}!{{ end }}{{ end }}",
			messages: testConversation,
			want:     "s|s|a\n\nb|c|{{ .System }}<",
		},
		{
			name: "a template of one turn",
			source: "{{ if .System }}S:{{ .System }} {{ end }}" +
				"U:{{ .Prompt }} A:{{ .Response }};",
			messages: testConversation,
			want:     "S:s U:a\n\nb A:c;U:{{ .System }}< A:",
		},
		{
			name:     "a last response is left open",
			source:   "U:{{ .Prompt }} A:{{ .Response }};",
			messages: testConversation[2:4],
			want:     "U:b A:c",
		},
		{
			name:     "a template without a response gets one at its end",
			source:   "[{{ .Prompt }}]",
			messages: testConversation[2:],
			want:     "[b]c[{{ .System }}<]",
		},
	}
	for _, c := range cases {
		got, err := renderPrompt(c.source, c.messages)
		if err != nil || got != c.want {
			t.Errorf("%s: got %q, %v; want %q", c.name, got, err, c.want)
		}
	}
}

func TestAPromptOverTheLimitIsNotRendered(t *testing.T) {
	const source = `{{ range 100 }}{{ printf "%999999s" "" }}{{ end }}`
	if _, err := renderPrompt(source, testConversation); err == nil {
		t.Error("a prompt of 100 MB was rendered")
	}
}
