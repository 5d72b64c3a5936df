package main

import (
	"reflect"
	"strings"
	"testing"
)

// The last message looks like a template, and must stay text.
var testConversation = []message{
	{Role: "system", Content: "s"},
	{Role: "user", Content: "a"},
	{Role: "user", Content: "b"},
	{Role: "assistant", Content: "c"},
	{Role: "user", Content: "{{ .System }}<"},
}

func renderPrompt(t *testing.T, source string, messages []message) (string, error) {
	parsed, err := parseTemplate(source)
	if err != nil {
		return "", err
	}
	rendered, err := parsed.render(t.Context(), nil, conversation{messages: messages})
	return rendered.Text, err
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
		got, err := renderPrompt(t, c.source, c.messages)
		if err != nil || got != c.want {
			t.Errorf("%s: got %q, %v; want %q", c.name, got, err, c.want)
		}
	}
}

func TestATemplateWithoutEndIsStopped(t *testing.T) {
	const twice = `{{ define "a" }}{{ if . }}{{ $rest := slice . 1 }}` +
		`{{ template "a" $rest }}{{ template "a" $rest }}{{ end }}{{ end }}`
	long := strings.Repeat("a", 60)
	causes := map[string]string{
		`{{ range 99999999999 }}{{ end }}`:                                "loops for too long",
		twice + `{{ template "a" "` + long + `" }}`:                       "loops for too long",
		`{{ $a := "a" }}{{ range 60 }}{{ $a = print $a $a }}{{ end }}`:    "too much text",
		`{{ $a := "a" }}{{ range 60 }}{{ $a = json $a }}{{ end }}`:        "too much text",
		`{{ $a := "a" }}{{ range 60 }}{{ $a = printf "%x" $a }}{{ end }}`: "too much text",
		`{{ printf "%999999s" "" }}`:                                      "a width",
		`{{ range 99999 }}` + strings.Repeat(long, 10) + `{{ end }}`:      "larger than 16 MiB",
		strings.Repeat(" ", maxTemplateBytes+1):                           "larger than 64 KiB",
	}
	for source, cause := range causes {
		_, err := renderPrompt(t, source, testConversation)
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%.80s: got %v", source, err)
		}
	}
}

func TestTagsAreReadFromHowEarlierAnswersAreWritten(t *testing.T) {
	cases := map[string]tags{
		`{{ if and $.IsThinkSet .Thinking -}} Hm: {{ .Thinking }} So: {{ end }}`: {
			Thinking: []string{"Hm:", "So:"},
		},
		`{{ if .Content }}a{{ else if .ToolCalls }} [CALLS] [{{ range .ToolCalls }}{{ end }}{{ end }}`: {
			ToolCall: "[CALLS] [",
		},
		`{{ if .ToolCalls }}{{ range .ToolCalls }}<c>{"name": {{ .ID }}{{ end }}{{ end }}`: {
			ToolCall: "<c>",
		},
		`{{ if .ToolCalls }}{{ range .ToolCalls }}{{ json . }};{{ end }}{{ end }}{{ .Thinking }}`: {},
	}
	for body, want := range cases {
		parsed, err := parseTemplate("{{ range .Messages }}" + body + "{{ end }}")
		if err != nil || !reflect.DeepEqual(parsed.tags, want) {
			t.Errorf("%s: got %+v, %v", body, parsed, err)
		}
	}
}
